// The activations of real models. The fused stores unroll each of them over a piece's accumulators.
#pragma once
#include "common/eltwise.hpp"

namespace onednn_ops::gpu {

template <int32_t... Algorithms>
struct Activations {
  static bool has(int32_t algorithm) { return ((algorithm == Algorithms) || ...); }

  template <int N>
  ONEDNN_OPS_INLINE static void apply(const Eltwise& activation, float (&values)[N]) {
    ((activation.algorithm == Algorithms ? activate<Algorithms>(activation, values) : void()), ...);
  }
};
using FusedActivations = Activations<kIdentity, kRelu, kSwish, kGeluErf, kGeluTanh>;

}  // namespace onednn_ops::gpu
