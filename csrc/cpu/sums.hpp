// A tile's float32 sums in scratch memory, and their way out through the shared epilogue.
#pragma once
#include "common/epilogue.hpp"
#include "cpu/runs.hpp"

namespace onednn_ops::cpu {

using CpuTile = Tile<int64_t>;

struct Sums {
  float* data;
  int pitch;

  // Whole runs, and a cache line more to keep a column's rows out of one cache set.
  static constexpr int pitch_for(int cols) { return ceil_div(cols, kRun) * kRun + 16; }
  ONEDNN_OPS_INLINE float* at(int row, int col) const { return data + row * pitch + col; }
};

void multiply_any(const Product& p, const CpuTile& tile, float* sums_data);
void finish_low_precision(const Product& p, const CpuTile& tile, int row, int col, int rows,
                          int cols, Sums sums);

// Stores `rows` x `cols` sums, which start at `sums.data`, at (row, col) within the tile.
[[gnu::noinline]] inline void finish(const Product& p, const CpuTile& tile, int row, int col,
                                     int rows, int cols, Sums sums) {
  if (p.low_precision) return finish_low_precision(p, tile, row, col, rows, cols, sums);
  for (int i = 0; i < rows; ++i)
    for_each_run(cols, [&](int j, auto length) ONEDNN_OPS_INLINE_LAMBDA {
      finish_run(p, tile, row + i, col + j, *reinterpret_cast<float (*)[length]>(sums.at(i, j)));
    });
}

}  // namespace onednn_ops::cpu
