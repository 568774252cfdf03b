// Walks a matrix in short vectors of its rows.
#pragma once
#include <sycl/sycl.hpp>

#include "sycl/attributes.hpp"
#include "sycl/ops/vectors_launch.hpp"

namespace onednn_ops::gpu {

// Calls `body(row, first column)` for this work-item's vectors, in a grid_for_runs.
template <class Body>
ONEDNN_OPS_INLINE void for_each_vector(sycl::nd_item<1> item, int64_t rows, int64_t cols,
                                       Body body) {
  const int64_t vectors_per_row = ceil_div(cols, VectorShape::kVector);
  const Division<int64_t> step = divide<int64_t>(item.get_global_range(0), vectors_per_row);
  Division<int64_t> place = divide<int64_t>(item.get_global_id(0), vectors_per_row);
  while (place.quotient < rows) {
    body(place.quotient, place.remainder * VectorShape::kVector);
    const bool wraps = place.remainder + step.remainder >= vectors_per_row;
    place.quotient += step.quotient + wraps;
    place.remainder += step.remainder - (wraps ? vectors_per_row : 0);
  }
}

}  // namespace onednn_ops::gpu
