// PReLU for integers: the work-items take vectors of columns in turn.
#pragma once
#include <sycl/sycl.hpp>

#include "sycl/ops/prelu_integers_launch.hpp"

namespace onednn_ops::gpu {

struct PreluIntegersKernel {
  using S = PreluIntegersShape;
  Prelu p;

  [[sycl::reqd_work_group_size(S::kWorkItems)]] void operator()(sycl::nd_item<1> item) const {
    const int64_t vectors_per_row = ceil_div(p.cols, S::kVector),
                  vectors = p.groups * p.rows * vectors_per_row;
#pragma nounroll
    for (int64_t vector = item.get_global_id(0); vector < vectors;
         vector += item.get_global_range(0)) {
      const auto [line, in_row] = divide(vector, vectors_per_row);
      prelu_integers<S::kVector>(p, line, in_row * S::kVector);
    }
  }
};

}  // namespace onednn_ops::gpu
