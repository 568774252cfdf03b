// What is left of a GateBackward when an XMX engine does it in the GEMM before.
#pragma once
#include "sycl/ops/moe.hpp"

namespace onednn_ops::gpu {

// Before the GEMM, which needs the routing weights by row.
struct RowWeightsKernel {
  GateBackward p;

  ONEDNN_OPS_WORK_GROUPS(VectorShape::kWorkItems, 8) void operator()(sycl::nd_item<1> item) const {
    for (int64_t index = item.get_global_id(0); index < p.tokens * p.top_k;
         index += item.get_global_range(0))
      SlotBackward<>(p, index).store_row_weight();
  }
};

// After it: adds up each routing weight's gradient. Eight work-items share a slot.
struct SlotTermsKernel {
  static constexpr int kLanes = 8, kVector = VectorShape::kVector;
  struct Params {
    GateBackward p;
    int32_t cols_of_term;
  } params;

  ONEDNN_OPS_WORK_GROUPS(VectorShape::kWorkItems, 8) void operator()(sycl::nd_item<1> item) const {
    const GateBackward& p = params.p;
    const sycl::sub_group lanes = item.get_sub_group();
    const int64_t slots = p.tokens * p.top_k;
    const int own = lanes.get_local_linear_id() % kLanes;
    // A work-group's slots take their turns together, for the shuffles' sake.
    for (int64_t first = item.get_group(0) * (VectorShape::kWorkItems / kLanes); first < slots;
         first += item.get_global_range(0) / kLanes) {
      const int64_t index = first + item.get_local_id(0) / kLanes;
      const SlotBackward<> slot(p, min(index, slots - 1));
      float terms[kVector] = {}, sum = 0;
      if (!slot.skipped()) {
        for (int col = own * params.cols_of_term; col < p.cols; col += kLanes * params.cols_of_term)
          sum += term_of(p, slot.row(), col);
        if (slot.has_bias_terms()) {
          const int64_t expert = slot.find_expert();
          for (int64_t col = own * kVector; col < p.out_cols; col += kLanes * kVector)
            slot.add_bias_terms(expert, col, terms);
        }
      }
#pragma unroll
      for (const float term : terms) sum += term;
#pragma unroll
      for (int apart = 1; apart < kLanes; apart *= 2)
        sum += sycl::permute_group_by_xor(lanes, sum, apart);
      if (own == 0 && index < slots) slot.finish(sum);
    }
  }
};

// `multiply()` launches the GEMM.
template <class Launcher, class Multiply>
void dispatch_around(Launcher& launcher, const GateBackward& p, int32_t cols_of_term,
                     Multiply multiply) {
  const auto grid = [&](int lanes) {
    return grid_for_vectors(launcher, p.tokens * p.top_k, lanes * VectorShape::kVector);
  };
  launcher.template launch<RowWeightsKernel>(p, grid(1));
  multiply();
  if (p.grad_weights.data)
    launcher.template launch<SlotTermsKernel>(SlotTermsKernel::Params{p, cols_of_term},
                                              grid(SlotTermsKernel::kLanes));
}

}  // namespace onednn_ops::gpu
