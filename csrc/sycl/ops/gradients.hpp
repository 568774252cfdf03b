// The gradients of a GEMM's epilogue: through the activation, and of the bias.
#pragma once
#include "common/gradients.hpp"
#include "sycl/local_memory.hpp"
#include "sycl/ops/gradients_launch.hpp"
#include "sycl/ops/vectors.hpp"

namespace onednn_ops::gpu {

template <class Vectors>
struct EltwiseBackwardKernel {
  using S = VectorShape;
  EltwiseBackward p;

  ONEDNN_OPS_WORK_GROUPS(S::kWorkItems, 5) void operator()(sycl::nd_item<1> item) const {
    for_each_vector(item, p.rows, p.cols, [&](int64_t row, int64_t col) ONEDNN_OPS_INLINE_LAMBDA {
      eltwise_backward_vector<S::kVector, Vectors>(p, row, col);
    });
  }
};

template <class Vectors>
struct GroupSumsKernel {
  using S = GroupSumsShape;
  GroupSums p;

  ONEDNN_OPS_WORK_GROUPS(S::kWorkItems, 4) void operator()(sycl::nd_item<1> item) const {
    if (has_few_rows(p)) return sum_alone(item);
    auto& partial = local_memory<float[S::kSlices][S::kCols]>(item);
    const int id = item.get_local_id(0);
    const int slice = id / (S::kCols / S::kVector),
              first = id % (S::kCols / S::kVector) * S::kVector;
    const int64_t strips = ceil_div(p.cols, S::kCols);

    int64_t begin = 0, groups_seen = 0;
    for (int64_t task = item.get_group(0); task < p.groups.count * strips;
         task += item.get_group_range(0)) {
      const auto [group, strip] = divide(task, strips);
      const int64_t col = strip * S::kCols;
      if (p.groups.ends) {  // a group begins at the greatest of the ends before it
        for (int64_t earlier = groups_seen + id; earlier < group; earlier += S::kWorkItems)
          begin = max(begin, stored_end(p.groups, earlier, p.rows));
        begin = sycl::reduce_over_group(item.get_group(), begin, sycl::maximum<int64_t>());
        groups_seen = group;
      } else {
        begin = group * p.groups.step;
      }

      float sums[S::kVector] = {};
      if (col + first < p.cols)
        add_rows<Vectors>(p, {begin + slice, stored_end(p.groups, group, p.rows)}, S::kSlices,
                          col + first, sums);
#pragma unroll
      for (int i = 0; i < S::kVector; ++i) partial[slice][first + i] = sums[i];
      sycl::group_barrier(item.get_group());

      if (id < S::kCols && col + id < p.cols) {
        float total[1] = {};
        for (int s = 0; s < S::kSlices; ++s) total[0] += partial[s][id];
        store_vector(p.out, offset_of(p.out, 0, group, col + id), 1, total);
      }
      sycl::group_barrier(item.get_group());
    }
  }

  ONEDNN_OPS_INLINE void sum_alone(sycl::nd_item<1> item) const {
    for_each_vector(
        item, p.groups.count, p.cols, [&](int64_t group, int64_t col) ONEDNN_OPS_INLINE_LAMBDA {
          float sums[S::kVector] = {};
          add_rows<Vectors>(p, {group * p.groups.step, stored_end(p.groups, group, p.rows)}, 1, col,
                            sums);
          AnyVectors::store(p.out, group, col, min<int64_t>(S::kVector, p.cols - col), sums);
        });
  }
};

}  // namespace onednn_ops::gpu
