// PReLU for integers: the work-items take runs of columns in turn.
#pragma once
#include <sycl/sycl.hpp>

#include "sycl/prelu_integers_plan.hpp"

namespace onednn_ops::gpu {

struct PreluIntegersKernel {
  using S = PreluIntegersShape;
  Prelu p;

  [[sycl::reqd_work_group_size(S::kWorkItems)]] void operator()(sycl::nd_item<1> item) const {
    const int64_t runs_per_row = ceil_div(p.cols, S::kRun), runs = p.groups * p.rows * runs_per_row;
#pragma nounroll
    for (int64_t run = item.get_global_id(0); run < runs; run += item.get_global_range(0)) {
      const auto [line, in_row] = divide(run, runs_per_row);
      prelu_integers<S::kRun>(p, line, in_row * S::kRun);
    }
  }
};

}  // namespace onednn_ops::gpu
