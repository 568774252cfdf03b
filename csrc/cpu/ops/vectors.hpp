// Cuts rows into the vectors that the shared element-wise code takes.
#pragma once
#include <type_traits>

#include "cpu/threads.hpp"

namespace onednn_ops::cpu {

// Long enough that choosing types and activation once a vector costs little.
inline constexpr int kVector = 128;
// For the tail of a row. Only a partial vector of this length moves element by element.
inline constexpr int kShortVector = 16;

// The N values from here on, as the array that the shared code takes.
template <int N>
ONEDNN_OPS_INLINE auto& vector_at(float* values) {
  return *reinterpret_cast<float (*)[N]>(values);
}

// Calls `body(first column, length as a compile-time constant)` for vectors that cover `cols`.
template <class Index, class Body>
ONEDNN_OPS_INLINE void for_each_vector(Index cols, Body body) {
  Index col = 0;
  for (; col + kVector <= cols; col += kVector) body(col, std::integral_constant<int, kVector>{});
  for (; col < cols; col += kShortVector) body(col, std::integral_constant<int, kShortVector>{});
}

// Calls `body(row, first column, length)` on all threads, for vectors that cover a matrix.
// `cost` is how many elements are read for each.
template <class Body>
void share_vectors(int threads, int64_t rows, int64_t cols, int64_t cost, Body body) {
  const int64_t vectors_per_task = ceil_div(int64_t(kSerialWork) / kVector, max<int64_t>(cost, 1));
  const int64_t vectors_per_row = ceil_div(cols, kVector), vectors = rows * vectors_per_row;
  run_tasks(threads, ceil_div(vectors, vectors_per_task), [&](int64_t task) {
    auto [row, in_row] = divide(task * vectors_per_task, vectors_per_row);
    for (int64_t left = min(vectors_per_task, vectors - task * vectors_per_task); left > 0;
         --left) {
      const int64_t first = in_row * kVector, this_row = row;
      for_each_vector(min<int64_t>(kVector, cols - first),
                      [&](int64_t col, auto length) { body(this_row, first + col, length); });
      if (++in_row == vectors_per_row) in_row = 0, ++row;
    }
  });
}

}  // namespace onednn_ops::cpu
