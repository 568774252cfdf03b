// A tile's sums in scratch memory, and their way out through the shared epilogue.
#pragma once
#include "common/tiles.hpp"
#include "cpu/runs.hpp"

namespace onednn_ops::cpu {

using CpuTile = Tile<int64_t>;

// The most rows of a tile. So many packed rows of a stay in the L2 cache.
inline constexpr int kTileRows = 192;

// Under int32 arithmetic, the floats hold the bits of integers.
struct Sums {
  float* data;
  int pitch;

  // Whole runs, and a cache line more to keep a column's rows out of one cache set.
  static constexpr int pitch_for(int cols) { return ceil_div(cols, kRun) * kRun + 16; }
  ONEDNN_OPS_INLINE float* at(int row, int col) const { return data + row * pitch + col; }

  static Sums zeroed(float* data, const CpuTile& tile) {
    __builtin_memset(data, 0, sizeof(float) * tile.rows * pitch_for(tile.cols));
    return {data, pitch_for(tile.cols)};
  }
};

// Stores `rows` x `cols` sums, which start at `sums.data`, at (row, col) within the tile.
void finish(const Product& p, const CpuTile& tile, int row, int col, int rows, int cols, Sums sums);

}  // namespace onednn_ops::cpu
