// Writes out the values that a quantized matrix stands for.
#pragma once
#include "common/scaling.hpp"
#include "sycl/runs.hpp"

namespace onednn_ops::gpu {

struct ExpandKernel {
  using S = RunShape;
  Gather p;

  ONEDNN_OPS_WORK_GROUPS(S::kWorkItems, 4) void operator()(sycl::nd_item<1> item) const {
    for_each_run(item, p.rows, p.cols, [&](int64_t row, int64_t col) ONEDNN_OPS_INLINE_LAMBDA {
      const int count = lesser<int64_t>(S::kRun, p.cols - col);
      float values[S::kRun];
      expand_run(p.in, p.scaling, 0, row, col, Along::kRow, count, values);
      AnyRuns::store(p.out, row, col, count, values);
    });
  }
};

}  // namespace onednn_ops::gpu
