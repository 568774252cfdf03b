// The gradients of a GEMM's epilogue, a short vector at a time.
#pragma once
#include "common/access.hpp"
#include "common/eltwise.hpp"
#include "common/tiles.hpp"

namespace onednn_ops {

template <int N, class Vectors = AnyVectors>
ONEDNN_OPS_INLINE void eltwise_backward_vector(const EltwiseBackward& p, int64_t row, int64_t col) {
  const int count = min<int64_t>(N, p.cols - col);
  float grads[N], inputs[N];
  Vectors::load(p.grad, row, col, count, grads);
  Vectors::load(p.pre_activation, row, col, count, inputs);
  multiply_by_derivative(p.activation, inputs, grads);
  Vectors::store(p.out, row, col, count, grads);
}

// Adds every `step`-th row of a span to `sums`. Partial sums keep the error of long groups small.
template <class Vectors = AnyVectors, int N>
ONEDNN_OPS_INLINE void add_rows(const GroupSums& p, Span<int64_t> span, int step, int64_t col,
                                float (&sums)[N]) {
  constexpr int64_t kPartialRows = 1024;
  const int count = min<int64_t>(N, p.cols - col);
  for (int64_t row = span.begin; row < span.end;) {
    float partial[N] = {};
    const int64_t end = min(span.end, row + kPartialRows * step);
#ifdef __SYCL_DEVICE_ONLY__
#pragma unroll 4
#endif
    for (; row < end; row += step) {
      float values[N];
      Vectors::load(p.in, row, col, count, values);
      const float weight = p.row_weights ? p.row_weights[row] : 1.f;
      ONEDNN_OPS_EACH_LANE
      for (int i = 0; i < N; ++i) partial[i] += weight * values[i];
    }
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) sums[i] += partial[i];
  }
}

}  // namespace onednn_ops
