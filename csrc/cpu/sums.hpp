// A tile's float32 sums in scratch memory, and their way out through the shared epilogue.
#pragma once
#include <type_traits>

#include "common/epilogue.hpp"

namespace onednn_ops::cpu {

using CpuTile = Tile<int64_t>;

// Long enough that choosing types and activation once a run costs little.
inline constexpr int kRun = 128;
// For what is left of a row. Only a part of one of these moves element by element.
inline constexpr int kShortRun = 16;

// Calls `body(first column, length as a compile-time constant)` for runs that cover `cols`.
template <class Body>
ONEDNN_OPS_INLINE void for_each_run(int cols, Body body) {
  int col = 0;
  for (; col + kRun <= cols; col += kRun) body(col, std::integral_constant<int, kRun>{});
  for (; col < cols; col += kShortRun) body(col, std::integral_constant<int, kShortRun>{});
}

struct Sums {
  float* data;
  int pitch;

  // Whole runs, and a cache line more to keep a column's rows out of one cache set.
  static constexpr int pitch_for(int cols) { return ceil_div(cols, kRun) * kRun + 16; }
  ONEDNN_OPS_INLINE float* at(int row, int col) const { return data + row * pitch + col; }
};

// Stores `rows` x `cols` sums, which start at `sums.data`, at (row, col) within the tile.
[[gnu::noinline]] inline void finish(const Product& p, const CpuTile& tile, int row, int col,
                                     int rows, int cols, Sums sums) {
  for (int i = 0; i < rows; ++i)
    for_each_run(cols, [&](int j, auto length) ONEDNN_OPS_INLINE_LAMBDA {
      finish_run(p, tile, row + i, col + j, *reinterpret_cast<float (*)[length]>(sums.at(i, j)));
    });
}

}  // namespace onednn_ops::cpu
