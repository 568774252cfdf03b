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

ONEDNN_OPS_INLINE bool is_plain(const Gate& gate) {
  return gate.limit == __builtin_inff() && gate.linear_offset == 0;
}

struct GateGradients {
  float g, u, result;  // the last is the unit's own
};

// `value` and `slope` are the activation's at gate_input(g).
ONEDNN_OPS_INLINE GateGradients through_gate(const Gate& gate, bool gated, float g, float u,
                                             float value, float slope, float grad) {
  const float factor = gated ? linear_factor(gate, u) : 1.f;
  return {through_gate_input(gate, g, grad * factor * slope),
          through_linear_factor(gate, u, grad * value), value * factor};
}

// The place in `terms` for a row's sum over the columns from `col` on.
ONEDNN_OPS_INLINE float& term_of(const GateBackward& p, int32_t row, uint32_t col) {
  return p.terms[int64_t{row} * ceil_div(uint32_t(p.cols), kColsOfTerm) + col / kColsOfTerm];
}

}  // namespace onednn_ops
