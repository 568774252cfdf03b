// PReLU's arithmetic and addressing. The forward pass is the backward one with x for a gradient.
#pragma once
#include "common/access.hpp"

namespace onednn_ops {

using PreluOffsets = OnednnOpsPreluOffsets;
using PreluAxes = OnednnOpsPreluAxis[kPreluInnerAxes];

// Both select by x > 0, which sends 0 and NaN to the slope.
ONEDNN_OPS_INLINE float prelu_scaled(float x, float value, float slope) {
  return x > 0 ? value : value * slope;
}
ONEDNN_OPS_INLINE float prelu_term(float x, float grad) { return x > 0 ? 0.f : grad * x; }

// Moves `at` along the inner axes, and returns what is left of `index` for the outermost one.
ONEDNN_OPS_INLINE int64_t move_along(const PreluAxes& axes, int64_t index, PreluOffsets& at) {
#pragma GCC unroll 2
  for (int i = kPreluInnerAxes - 1; i >= 0; --i) {
    if (axes[i].size == 1) continue;
    const Division<int64_t> place = divide(index, axes[i].size);
    at.x += place.remainder * axes[i].strides.x;
    at.weight += place.remainder * axes[i].strides.weight;
    at.grad += place.remainder * axes[i].strides.grad;
    at.out += place.remainder * axes[i].strides.out;
    at.sums += place.remainder * axes[i].strides.sums;
    index = place.quotient;
  }
  return index;
}

ONEDNN_OPS_INLINE PreluOffsets start_of_group(const Prelu& p, int64_t group, int64_t chunk) {
  PreluOffsets at{};
  group = move_along(p.inner_groups, group, at);
  at.x += offset_of(p.x, group, 0, 0);
  at.weight += offset_of(p.weight, group, 0, 0);
  at.grad += offset_of(p.grad, group, 0, 0);
  at.out += offset_of(p.out, group, 0, 0);
  at.sums += offset_of(p.sums, group, chunk, 0);
  return at;
}

// As load_vector, but a stride of 0 costs one load.
template <int N>
ONEDNN_OPS_INLINE void load_cols(const Matrix& matrix, int64_t row_start, int64_t col, int count,
                                 float (&values)[N]) {
  if (matrix.col_stride != 0)
    return load_vector(matrix, row_start + col * matrix.col_stride, matrix.col_stride, count,
                       values);
  const float value = load_one(matrix, row_start);
  ONEDNN_OPS_EACH_LANE
  for (int i = 0; i < N; ++i) values[i] = i < count ? value : 0.f;
}

// Takes `count` columns of a row, of any types and strides. `at` is where its group starts.
template <bool Backward, int N>
ONEDNN_OPS_INLINE void prelu_vector(const Prelu& p, PreluOffsets at, int64_t row, int64_t col,
                                    int count, const float* slopes, float* sums) {
  row = move_along(p.inner_rows, row, at);
  float x[N], grad[N], out[N];
  load_cols(p.x, at.x + row * p.x.row_stride, col, count, x);
  if constexpr (Backward) load_cols(p.grad, at.grad + row * p.grad.row_stride, col, count, grad);
  ONEDNN_OPS_EACH_LANE
  for (int i = 0; i < N; ++i) {
    out[i] = prelu_scaled(x[i], Backward ? grad[i] : x[i], slopes[i]);
    if constexpr (Backward) sums[i] += prelu_term(x[i], grad[i]);
  }
  if (p.out.data) store_vector(p.out, at.out + row * p.out.row_stride + col, count, out);
}

}  // namespace onednn_ops
