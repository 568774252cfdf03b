// Walks a matrix in short vectors of its rows.
#pragma once
#include <sycl/sycl.hpp>

#include "sycl/attributes.hpp"
#include "sycl/ops/vectors_launch.hpp"

namespace onednn_ops::gpu {

// Calls `body(row, first column)` for this work-item's vectors, in a grid_for_vectors.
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

// The same in a grid_for_rows. On Intel's GPUs a work-group takes a whole row, so its address is
// worked out once for all lanes, and without a division.
template <class Body>
ONEDNN_OPS_INLINE void for_each_vector_of_rows(sycl::nd_item<1> item, int64_t rows, int64_t cols,
                                               Body body) {
#ifdef __NVPTX__
  for_each_vector(item, rows, cols, body);
#else
  constexpr int kStep = VectorShape::kWorkItems * VectorShape::kVector;
#pragma nounroll
  for (uint32_t row = item.get_group(0); row < uint32_t(rows); row += item.get_group_range(0))
#pragma nounroll
    for (int64_t col = item.get_local_id(0) * VectorShape::kVector; col < cols; col += kStep)
      body(row, col);
#endif
}

}  // namespace onednn_ops::gpu
