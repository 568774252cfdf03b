// Quantizes with given scales and zero points, in the steps of a GEMM's epilogue.
#pragma once
#include "common/scaling.hpp"

namespace onednn_ops {

// The N elements from `col` on. `line` counts the rows of all the matrices.
template <int N>
ONEDNN_OPS_INLINE void quantize_static_vector(const QuantizeStatic& p, int64_t line, int64_t col) {
  const auto [group, row] = divide(line, p.rows);
  const int count = min<int64_t>(N, p.cols - col);
  float values[N], given[N];
  load_vector(p.in, offset_of(p.in, group, row, col), p.in.col_stride, count, values);
  load_blocks<false>(p.scaling.scale, group, row, col, Along::kRow, count, given,
                     [](const Matrix& m, int64_t at)
                         ONEDNN_OPS_INLINE_LAMBDA { return load_one(m, at); });
  ONEDNN_OPS_EACH_LANE
  for (int i = 0; i < N; ++i) values[i] /= given[i];
  if (p.scaling.zero_point.values.data) {
    load_blocks<false>(p.scaling.zero_point, group, row, col, Along::kRow, count, given,
                       [](const Matrix& m, int64_t at)
                           ONEDNN_OPS_INLINE_LAMBDA { return float(load_integer(m, at)); });
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) values[i] += given[i];
  }
  store_numbers(p.out, line * p.cols + col, count, values);
}

}  // namespace onednn_ops
