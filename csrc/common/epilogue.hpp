// What happens to a product's float32 sums, and the gradient of that, a short run at a time.
#pragma once
#include "common/access.hpp"
#include "common/eltwise.hpp"
#include "common/tiles.hpp"

namespace onednn_ops {

ONEDNN_OPS_INLINE bool has_epilogue(const Product& p) {
  return p.bias.data || p.pre_activation.data || p.activation.algorithm != kIdentity;
}

// Which way a work-item's run of sums lies. XMX leaves each lane a piece of one column.
enum class Along { kRow, kColumn };

// Finishes and stores N sums that start at (row, col) within the tile. What lies outside the tile
// is dropped, so the caller needs no mask.
template <Along Direction = Along::kRow, int N, class Index>
ONEDNN_OPS_INLINE void finish_run(const Product& p, const Tile<Index>& tile, int row, int col,
                                  float (&sums)[N]) {
  constexpr bool kDown = Direction == Along::kColumn;
  if (row >= tile.rows || col >= tile.cols) return;
  const int count = kDown ? tile.rows - row : tile.cols - col;
  const auto offset_in = [&](const Matrix& matrix) ONEDNN_OPS_INLINE_LAMBDA {
    return offset_of(matrix, tile.group, tile.row + row, tile.col + col);
  };
  const auto store = [&](const Matrix& matrix) ONEDNN_OPS_INLINE_LAMBDA {
    store_run(matrix, offset_in(matrix), count, sums, kDown ? matrix.row_stride : 1);
  };
  if (p.bias.data && !tile.padding) {
    float bias[N];
    load_run(p.bias, offset_in(p.bias), kDown ? p.bias.row_stride : p.bias.col_stride, count, bias);
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) sums[i] += bias[i];
  }
  if (p.pre_activation.data) store(p.pre_activation);
  if (!tile.padding) activate(p.activation, sums);
  store(p.out);
}

template <int N>
ONEDNN_OPS_INLINE void eltwise_backward_run(const EltwiseBackward& p, int64_t row, int64_t col) {
  const int count = lesser<int64_t>(N, p.cols - col);
  float grads[N], inputs[N];
  load_run(p.grad, offset_of(p.grad, 0, row, col), p.grad.col_stride, count, grads);
  load_run(p.pre_activation, offset_of(p.pre_activation, 0, row, col), p.pre_activation.col_stride,
           count, inputs);
  multiply_by_derivative(p.activation, inputs, grads);
  store_run(p.out, offset_of(p.out, 0, row, col), count, grads);
}

// Adds every `step`-th row of a span to `sums`. Partial sums keep the error of long groups small.
template <int N>
ONEDNN_OPS_INLINE void add_rows(const GroupSums& p, Span<int64_t> span, int step, int64_t col,
                                float (&sums)[N]) {
  constexpr int64_t kPartialRows = 1024;
  const int count = lesser<int64_t>(N, p.cols - col);
  for (int64_t row = span.begin; row < span.end;) {
    float partial[N] = {};
    for (const int64_t end = lesser(span.end, row + kPartialRows * step); row < end; row += step) {
      float values[N];
      load_run(p.in, offset_of(p.in, 0, row, col), p.in.col_stride, count, values);
      ONEDNN_OPS_EACH_LANE
      for (int i = 0; i < N; ++i) partial[i] += values[i];
    }
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) sums[i] += partial[i];
  }
}

}  // namespace onednn_ops
