// A tile's accumulators in scratch memory, and their way out through the shared epilogue.
#pragma once
#include "common/tiles.hpp"
#include "cpu/ops/vectors.hpp"

namespace onednn_ops::cpu {

using CpuTile = Tile<int64_t>;

// The most rows of a tile. So many packed rows of a stay in the L2 cache.
inline constexpr int kTileRows = 192;

// Under int32 arithmetic, the floats hold the bits of integers.
struct Accumulators {
  float* data;
  int pitch;

  // Whole vectors, and a cache line more to keep a column's rows out of one cache set.
  static constexpr int pitch_for(int cols) { return ceil_div(cols, kVector) * kVector + 16; }
  ONEDNN_OPS_INLINE float* at(int row, int col) const { return data + row * pitch + col; }

  static Accumulators zeroed(float* data, const CpuTile& tile) {
    __builtin_memset(data, 0, sizeof(float) * tile.rows * pitch_for(tile.cols));
    return {data, pitch_for(tile.cols)};
  }
};

// Stores `rows` x `cols` accumulators, which start at `acc.data`, at (row, col) within the tile.
void finish(const Gemm& p, const CpuTile& tile, int row, int col, int rows, int cols,
            Accumulators acc);

}  // namespace onednn_ops::cpu
