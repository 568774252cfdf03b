// A gated unit is activation(gate_input(g)) * linear_factor(u).
#pragma once
#include "common/base.hpp"

namespace onednn_ops {

ONEDNN_OPS_INLINE float gate_input(const Gate& gate, float g) { return min(g, gate.limit); }

ONEDNN_OPS_INLINE float linear_factor(const Gate& gate, float u) {
  return clamp(u, -gate.limit, gate.limit) + gate.linear_offset;
}

// As in torch, a value that is at the limit still has its gradient.
ONEDNN_OPS_INLINE float through_gate_input(const Gate& gate, float g, float grad) {
  return g > gate.limit ? 0.f : grad;
}

ONEDNN_OPS_INLINE float through_linear_factor(const Gate& gate, float u, float grad) {
  return __builtin_fabsf(u) > gate.limit ? 0.f : grad;
}

}  // namespace onednn_ops
