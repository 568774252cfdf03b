// oneDNN's eltwise algorithms, each beside its derivative. docs/operators.md has the formulas.
#pragma once
#include "common/math.hpp"

namespace onednn_ops {

namespace eltwise {

// gelu_tanh(x) = x * logistic(gelu_argument(x))
inline constexpr float kGeluLinear = 1.59576912f, kGeluCubic = 0.044715f * kGeluLinear;
ONEDNN_OPS_INLINE float gelu_argument(float x) { return x * (kGeluLinear + kGeluCubic * x * x); }

// tanh(softplus(x)) = n / (n + 2). Above this limit it is 1, and n would soon overflow.
inline constexpr float kMishLimit = 20;
ONEDNN_OPS_INLINE float mish_numerator(float x) {
  const float e = math::exp(min(x, kMishLimit));
  return e * (e + 2);
}

// Intel's GPU compiler makes a bare clamp to [0, 1] a saturation, which turns NaN into 0.
ONEDNN_OPS_INLINE float clamp_0_to_1(float x) { return x != x ? x : clamp(x, 0.f, 1.f); }

inline constexpr int32_t kAny = -1;

// Calls `use(function, derivative)`. The choice is made once, outside the caller's loop.
// A caller that knows the algorithm names it, and is spared compiling the others.
template <int32_t Known = kAny, class Use>
ONEDNN_OPS_INLINE void select(const Eltwise& eltwise, Use use) {
  const float a = eltwise.alpha, b = eltwise.beta;
#define OF_X(...) [=]([[maybe_unused]] float x) ONEDNN_OPS_INLINE_LAMBDA -> float { __VA_ARGS__; }
  // clang-format off
  switch (Known == kAny ? eltwise.algorithm : Known) {
    case kIdentity:
      return;
    case kRelu:  // a = 0 must take -Inf to 0
      return use(OF_X(return x <= 0 ? (a == 0 ? 0.f : a * x) : x),
                 OF_X(return x > 0 ? 1.f : a));
    case kTanh:
      return use(OF_X(return math::tanh(x)),
                 OF_X(return 4 * math::logistic_slope(2 * x)));
    case kElu:
      return use(OF_X(return x > 0 ? x : a * math::expm1(x)),
                 OF_X(return x > 0 ? 1.f : a * math::exp(x)));
    case kSquare:
      return use(OF_X(return x * x),
                 OF_X(return 2 * x));
    case kAbs:
      return use(OF_X(return math::abs(x)),
                 OF_X(return x > 0 ? 1.f : x < 0 ? -1.f : 0.f));
    case kSqrt:
      return use(OF_X(return math::sqrt(x)),
                 OF_X(return 0.5f / math::sqrt(x)));
    case kLinear:
      return use(OF_X(return a * x + b),
                 OF_X(return a));
    case kSoftRelu:
      return use(OF_X(return math::abs(a * x) == math::kInfinity ? (a * x > 0 ? x : 0.f)
                                                                 : math::softplus(a * x) / a),
                 OF_X(return math::logistic(a * x)));
    case kLogistic:
      return use(OF_X(return math::logistic(x)),
                 OF_X(return math::logistic_slope(x)));
    case kExp:
      return use(OF_X(return math::exp(x)),
                 OF_X(return math::exp(x)));
    case kGeluTanh:
      return use(OF_X(return x * math::logistic(gelu_argument(x))),
                 OF_X(const float near = clamp(x, -20.f, 20.f), u = gelu_argument(near);
                      return math::logistic(u) + math::logistic_slope(u) * near *
                                                     (kGeluLinear + 3 * kGeluCubic * near * near)));
    case kSwish:
      return use(OF_X(return x * math::logistic(a * x)),
                 OF_X(const float u = clamp(a * x, -200.f, 200.f);
                      return math::logistic(u) + u * math::logistic_slope(u)));
    case kLog:
      return use(OF_X(return math::log(x)),
                 OF_X(return 1 / x));
    case kClip:
      return use(OF_X(return clamp(x, a, b)),
                 OF_X(return x > a && x <= b ? 1.f : 0.f));
    case kClipV2:
      return use(OF_X(return clamp(x, a, b)),
                 OF_X(return x > a && x < b ? 1.f : 0.f));
    case kPow:
      return use(OF_X(return a * math::pow(x, b)),
                 OF_X(return b == 0 ? 0.f : a * b * math::pow(x, b - 1)));
    case kGeluErf:
      return use(OF_X(return x * math::normal_cdf(x)),
                 OF_X(const float near = clamp(x, -20.f, 20.f);
                      return math::normal_cdf(near) + near * math::normal_density(near)));
    case kRound:
      return use(OF_X(return math::round(x)),
                 OF_X(return 0));
    case kMish:
      return use(OF_X(const float n = mish_numerator(x); return x * (n / (n + 2))),
                 OF_X(const float near = clamp(x, -200.f, kMishLimit), n = mish_numerator(near);
                      return (n + near * math::logistic(near) * (4 * (n + 1) / (n + 2))) / (n + 2)));
    case kHardswish:
      return use(OF_X(return x * clamp_0_to_1(a * x + b)),
                 OF_X(const float v = a * x + b; return v <= 0 ? 0.f : v >= 1 ? 1.f : v + a * x));
    case kHardsigmoid:
      return use(OF_X(return clamp_0_to_1(a * x + b)),
                 OF_X(const float v = a * x + b; return v > 0 && v < 1 ? a : 0.f));
  }
    // clang-format on
#undef OF_X
}

}  // namespace eltwise

template <int32_t Known = eltwise::kAny, int N>
ONEDNN_OPS_INLINE void activate(const Eltwise& activation, float (&values)[N]) {
  eltwise::select<Known>(activation, [&](auto function, auto) ONEDNN_OPS_INLINE_LAMBDA {
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) values[i] = function(values[i]);
  });
}

template <int N>
ONEDNN_OPS_INLINE void multiply_by_derivative(const Eltwise& activation, const float (&inputs)[N],
                                              float (&grads)[N]) {
  eltwise::select(activation, [&](auto, auto derivative) ONEDNN_OPS_INLINE_LAMBDA {
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) grads[i] *= derivative(inputs[i]);
  });
}

template <int N>
ONEDNN_OPS_INLINE void activate_with_slopes(const Eltwise& activation, const float (&inputs)[N],
                                            float (&values)[N], float (&slopes)[N]) {
  ONEDNN_OPS_EACH_LANE
  for (int i = 0; i < N; ++i) values[i] = inputs[i], slopes[i] = 1;
  eltwise::select(activation, [&](auto function, auto derivative) ONEDNN_OPS_INLINE_LAMBDA {
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) values[i] = function(inputs[i]), slopes[i] = derivative(inputs[i]);
  });
}

}  // namespace onednn_ops
