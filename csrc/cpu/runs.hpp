// Cuts rows into the runs that the shared element-wise code takes.
#pragma once
#include <type_traits>

#include "cpu/threads.hpp"

namespace onednn_ops::cpu {

// Long enough that choosing types and activation once a run costs little.
inline constexpr int kRun = 128;
// For what is left of a row. Only a part of one of these moves element by element.
inline constexpr int kShortRun = 16;

// The N values from here on, as the array that the shared code takes.
template <int N>
ONEDNN_OPS_INLINE auto& run_at(float* values) {
  return *reinterpret_cast<float (*)[N]>(values);
}

// Calls `body(first column, length as a compile-time constant)` for runs that cover `cols`.
template <class Index, class Body>
ONEDNN_OPS_INLINE void for_each_run(Index cols, Body body) {
  Index col = 0;
  for (; col + kRun <= cols; col += kRun) body(col, std::integral_constant<int, kRun>{});
  for (; col < cols; col += kShortRun) body(col, std::integral_constant<int, kShortRun>{});
}

// Calls `body(row, first column, length)` on all threads, for runs that cover a matrix.
// `cost` is how many elements are read for each.
template <class Body>
void share_runs(int threads, int64_t rows, int64_t cols, int64_t cost, Body body) {
  const int64_t runs_per_task = ceil_div(int64_t(kSerialWork) / kRun, greater<int64_t>(cost, 1));
  const int64_t runs_per_row = ceil_div(cols, kRun), runs = rows * runs_per_row;
  run_tasks(threads, ceil_div(runs, runs_per_task), [&](int64_t task) {
    auto [row, in_row] = divide(task * runs_per_task, runs_per_row);
    for (int64_t left = lesser(runs_per_task, runs - task * runs_per_task); left > 0; --left) {
      const int64_t first = in_row * kRun, this_row = row;
      for_each_run(lesser<int64_t>(kRun, cols - first),
                   [&](int64_t col, auto length) { body(this_row, first + col, length); });
      if (++in_row == runs_per_row) in_row = 0, ++row;
    }
  });
}

}  // namespace onednn_ops::cpu
