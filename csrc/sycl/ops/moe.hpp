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

// For many tokens on Intel's GPUs. A slot's row and weight are looked up once for several vectors.
template <class T>
struct WideCombineKernel {
  using S = WideCombineShape;
  static constexpr int kVector = VectorShape::kVector, kApart = S::kWorkItems * kVector;
  Combine p;

  ONEDNN_OPS_WORK_GROUPS(S::kWorkItems, 8) void operator()(sycl::nd_item<1> item) const {
    const uint32_t cols = p.cols, own = item.get_local_id(0) * kVector;
#pragma nounroll
    for (uint32_t token = item.get_group(0); token < uint32_t(p.tokens);
         token += item.get_group_range(0))
#pragma nounroll
      for (uint32_t first = 0; first < cols; first += S::kCols) {
        float sums[S::kVectors][kVector] = {};
#pragma nounroll
        for (uint32_t choice = 0; choice < uint32_t(p.top_k); ++choice)
          add_slot(token, choice, first + own, sums);
#pragma unroll
        for (int v = 0; v < S::kVectors; ++v)
          if (const uint32_t col = first + own + v * kApart; col < cols)
            WholeVectors<T>::store(p.out, token, col, kVector, sums[v]);
      }
  }

  // Past the row's end, its last vector is read again.
  ONEDNN_OPS_INLINE void add_slot(uint32_t token, uint32_t choice, uint32_t col,
                                  float (&sums)[S::kVectors][kVector]) const {
    const int32_t row = p.row_of_slot[token * uint32_t(p.top_k) + choice];
    if (row == kSkipped) return;
    float weight = 1, values[S::kVectors][kVector];
    if (p.weights.data) weight = load_one(p.weights, offset_of(p.weights, 0, token, choice));
#pragma unroll
    for (int v = 0; v < S::kVectors; ++v)
      WholeVectors<T>::load(p.in, row, min<uint32_t>(col + v * kApart, p.cols - kVector), kVector,
                            values[v]);
#pragma unroll
    for (int v = 0; v < S::kVectors; ++v)
#pragma unroll
      for (int i = 0; i < kVector; ++i) sums[v][i] = sums[v][i] + weight * values[v][i];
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

// The same for most models' layers, with a sub-group for every slot. Without the other cases' code
// and a loop over slots, it has the registers to keep twice as many loads in flight.
template <class T>
struct SwigluBackwardKernel {
  using S = VectorShape;
  GateBackward p;

  ONEDNN_OPS_WORK_GROUPS(S::kWorkItems, 4) void operator()(sycl::nd_item<1> item) const {
    GateBackward known = p;
    known.activation.algorithm = kSwish;
    known.gate = {kGateHalves, math::kInfinity, -0.f};  // adding -0 is compiled away
    // Or the slopes would be finished in that branch, and all their terms kept until then.
    if (!known.grad_pre_activation.data) __builtin_unreachable();
    const sycl::sub_group lanes = item.get_sub_group();
    const int index =
        item.get_group(0) * lanes.get_group_linear_range() + lanes.get_group_linear_id();
    if (index >= p.tokens * p.top_k) return;
    const SlotBackward<WholeVectors<T>> slot(known, index);
    float terms[S::kVector] = {}, sum = 0;
#pragma nounroll
    for (int col = lanes.get_local_linear_id() * S::kVector; col < p.cols && !slot.skipped();
         col += lanes.get_local_linear_range() * S::kVector)
      slot.run(col, terms);
#pragma unroll
    for (const float term : terms) sum += term;
    sum = sycl::reduce_over_group(lanes, sum, sycl::plus<float>());
    if (lanes.leader()) slot.finish(sum);
  }
};

}  // namespace onednn_ops::gpu
