// Writes out the values that a quantized matrix stands for.
#pragma once
#include "common/scaling.hpp"
#include "sycl/ops/vectors.hpp"

namespace onednn_ops::gpu {

struct DequantizeKernel {
  using S = VectorShape;
  Gather p;

  ONEDNN_OPS_WORK_GROUPS(S::kWorkItems, 4) void operator()(sycl::nd_item<1> item) const {
    for_each_vector(item, p.rows, p.cols, [&](int64_t row, int64_t col) ONEDNN_OPS_INLINE_LAMBDA {
      const int count = min<int64_t>(S::kVector, p.cols - col);
      float values[S::kVector];
      dequantize_vector(p.in, p.scaling, 0, row, col, Along::kRow, count, values);
      AnyVectors::store(p.out, row, col, count, values);
    });
  }
};

}  // namespace onednn_ops::gpu
