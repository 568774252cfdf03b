// Quantizes with given scales and zero points.
#pragma once
#include "common/quantize_static.hpp"
#include "sycl/ops/vectors.hpp"

namespace onednn_ops::gpu {

struct QuantizeStaticKernel {
  using S = VectorShape;
  QuantizeStatic p;

  ONEDNN_OPS_WORK_GROUPS(S::kWorkItems, 4) void operator()(sycl::nd_item<1> item) const {
    for_each_vector(item, p.groups * p.rows, p.cols,
                    [&](int64_t line, int64_t col) ONEDNN_OPS_INLINE_LAMBDA {
                      quantize_static_vector<S::kVector>(p, line, col);
                    });
  }
};

}  // namespace onednn_ops::gpu
