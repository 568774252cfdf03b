// The kernels that move an MoE layer's rows: to the experts, back from them, and through the gate.
#pragma once
#include "common/moe.hpp"
#include "sycl/ops/moe_launch.hpp"
#include "sycl/ops/vectors.hpp"

namespace onednn_ops::gpu {

template <class Vectors>
struct GatherKernel {
  using S = VectorShape;
  Gather p;

  ONEDNN_OPS_WORK_GROUPS(S::kWorkItems, 8) void operator()(sycl::nd_item<1> item) const {
    for_each_vector_of_rows(item, p.rows, p.cols,
                            [&](int64_t row, int64_t col) ONEDNN_OPS_INLINE_LAMBDA {
                              gather_vector<S::kVector, Vectors>(p, row, col);
                            });
  }
};

template <class Vectors>
struct PermuteKernel {
  using S = VectorShape;
  Permute p;

  ONEDNN_OPS_WORK_GROUPS(S::kWorkItems, 6) void operator()(sycl::nd_item<1> item) const {
    for_each_vector_of_rows(item, p.tokens, p.cols,
                            [&](int64_t token, int64_t col) ONEDNN_OPS_INLINE_LAMBDA {
                              permute_vector<S::kVector, Vectors>(p, token, col);
                            });
  }
};

template <class Vectors>
struct CombineKernel {
  using S = VectorShape;
  Combine p;

  ONEDNN_OPS_WORK_GROUPS(S::kWorkItems, 3) void operator()(sycl::nd_item<1> item) const {
    for_each_vector_of_rows(item, p.tokens, p.cols,
                            [&](int64_t token, int64_t col) ONEDNN_OPS_INLINE_LAMBDA {
                              combine_vector<S::kVector, Vectors>(p, token, col);
                            });
  }
};

template <class Vectors>
struct GateBackwardKernel {
  using S = VectorShape;
  GateBackward p;

  ONEDNN_OPS_WORK_GROUPS(S::kWorkItems, 2) void operator()(sycl::nd_item<1> item) const {
    const sycl::sub_group lanes = item.get_sub_group();
    const int first = lanes.get_local_linear_id() * S::kVector;
    const int step = lanes.get_local_linear_range() * S::kVector;
    const int64_t sub_groups = lanes.get_group_linear_range();

    for (int64_t index = item.get_group(0) * sub_groups + lanes.get_group_linear_id();
         index < p.tokens * p.top_k; index += item.get_group_range(0) * sub_groups) {
      const SlotBackward<Vectors> slot(p, index);
      float terms[S::kVector] = {}, sum = 0;
      if (!slot.skipped()) {
        slot.prefetch(first + step);
        for (int64_t col = first; col < p.cols; col += step) {
          slot.prefetch(col + 2 * step);
          slot.run(col, terms);
        }
        if (slot.has_bias_terms()) {
          const int64_t expert = slot.find_expert();
          for (int64_t col = first; col < p.out_cols; col += step)
            slot.add_bias_terms(expert, col, terms);
        }
      }
#pragma unroll
      for (const float term : terms) sum += term;
      sum = sycl::reduce_over_group(lanes, sum, sycl::plus<float>());
      if (lanes.leader()) slot.finish(sum);
    }
  }
};

}  // namespace onednn_ops::gpu
