#pragma once
#include <sycl/sycl.hpp>

#include "sycl/runs_plan.hpp"

namespace onednn_ops::gpu {

// Calls `body(row, first column)` for this work-item's runs, in a grid_for_runs.
template <class Body>
ONEDNN_OPS_INLINE void for_each_run(sycl::nd_item<1> item, int64_t rows, int64_t cols, Body body) {
  const int64_t runs_per_row = ceil_div(cols, RunShape::kRun);
  for (int64_t run = item.get_global_id(0); run < rows * runs_per_row;
       run += item.get_global_range(0)) {
    const Division<int64_t> place = divide(run, runs_per_row);
    body(place.quotient, place.remainder * RunShape::kRun);
  }
}

}  // namespace onednn_ops::gpu
