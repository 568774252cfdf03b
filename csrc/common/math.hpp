// Float32 functions, good to a few units in the last place. They have no branches and call no
// library, so CPU loops over them vectorise and every backend has the same formulas.
#pragma once
#include "common/base.hpp"

#ifdef ONEDNN_OPS_HARDWARE_MATH
#include <sycl/sycl.hpp>
#endif

namespace onednn_ops::math {

inline constexpr float kInfinity = __builtin_inff(), kNan = __builtin_nanf("");
inline constexpr float kLn2 = 0.693147181f, kLog2E = 1.44269504f;

ONEDNN_OPS_INLINE float abs(float x) { return __builtin_fabsf(x); }
ONEDNN_OPS_INLINE float round(float x) { return __builtin_rintf(x); }
ONEDNN_OPS_INLINE float sqrt(float x) { return __builtin_sqrtf(x); }

// Coefficients run from the constant term up.
template <class... Higher>
ONEDNN_OPS_INLINE float polynomial(float x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0)
    return constant;
  else
    return constant + x * polynomial(x, higher...);
}

// A value and the integer nearest to it, for magnitudes below 2^22.
struct Nearest {
  float value;
  int32_t integer;
};
ONEDNN_OPS_INLINE Nearest nearest(float x) {
  constexpr float kShift = 0x1.8p23f;
  const float shifted = x + kShift;
  return {shifted - kShift, int32_t(bit_cast<uint32_t>(shifted) - bit_cast<uint32_t>(kShift))};
}

ONEDNN_OPS_INLINE float power_of_two(int32_t n) { return bit_cast<float>(uint32_t(n + 127) << 23); }

// x * 2^n for |n| <= 252. Two steps let the result overflow or become subnormal.
ONEDNN_OPS_INLINE float scale(float x, int32_t n) {
  return x * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
}

// For |r| <= ln(2) / 2.
ONEDNN_OPS_INLINE float expm1_near_zero(float r) {
  return r + r * r * polynomial(r, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f);
}

// exp(x) = (1 + excess) * 2^exponent
struct ExpParts {
  float excess;
  int32_t exponent;
};
ONEDNN_OPS_INLINE ExpParts exp_parts(float x) {
  // The first part of ln(2) is so short that its product with the exponent is exact.
  constexpr float kLn2High = 0x1.62ep-1f, kLn2Low = 3.19461849e-5f;
  const Nearest n = nearest(x * kLog2E);
  return {expm1_near_zero(x - n.value * kLn2High - n.value * kLn2Low), n.integer};
}

ONEDNN_OPS_INLINE float exp(float x) {
  const ExpParts parts = exp_parts(clamp(x, -110.f, 89.f));
  return scale(1 + parts.excess, parts.exponent);
}

#ifdef __NVPTX__

// Tensor cores idle during an epilogue, so these two use the hardware's approximations. They are
// good to two units in the last place, but give zero for a subnormal.
ONEDNN_OPS_INLINE float decay(float x) {
  float near, power;
  asm("min.NaN.f32 %0, %1, 110.0;" : "=f"(near) : "f"(x));
  const float exponent = near * -kLog2E;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return __builtin_fmaf(-power, __builtin_fmaf(exponent, kLn2, near), power);
}

ONEDNN_OPS_INLINE float ratio(float a, float b) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(b));
  return a * reciprocal;
}

#elif defined(ONEDNN_OPS_HARDWARE_MATH) && defined(__SYCL_DEVICE_ONLY__)

// The same on Intel's GPUs.
ONEDNN_OPS_INLINE float decay(float x) {
  const float near = min(x, 110.f), exponent = near * -kLog2E, power = sycl::native::exp2(exponent);
  return __builtin_fmaf(-power, __builtin_fmaf(exponent, kLn2, near), power);
}

ONEDNN_OPS_INLINE float ratio(float a, float b) { return a * sycl::native::recip(b); }

#else

// exp(-x) for x >= 0, and a / b for b >= 1.
ONEDNN_OPS_INLINE float decay(float x) { return exp(-x); }
ONEDNN_OPS_INLINE float ratio(float a, float b) { return a / b; }

#endif

// For x <= 0.
ONEDNN_OPS_INLINE float expm1(float x) {
  const ExpParts parts = exp_parts(clamp(x, -20.f, 0.f));
  const float power = power_of_two(parts.exponent);
  return power * parts.excess + (power - 1);
}

// For -1/2 <= x <= 1, as 2 atanh(s).
ONEDNN_OPS_INLINE float log1p(float x) {
  const float s = x / (2 + x);
  return s * polynomial(s * s, 2.f, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f, 2 / 11.f, 2 / 13.f);
}

// ln(x) = exponent * ln(2) + rest, for a finite x > 0.
struct LogParts {
  float exponent, rest;
};
ONEDNN_OPS_INLINE LogParts log_parts(float x) {
  const bool subnormal = x < 0x1p-126f;
  const uint32_t bits = bit_cast<uint32_t>(x * (subnormal ? 0x1p24f : 1.f));
  const int32_t exponent = int32_t(bits - bit_cast<uint32_t>(0.70710678f)) >> 23;
  const float mantissa = bit_cast<float>(bits - (uint32_t(exponent) << 23));
  return {exponent - (subnormal ? 24.f : 0.f), log1p(mantissa - 1)};
}

ONEDNN_OPS_INLINE float log(float x) {
  const LogParts parts = log_parts(x);
  const float finite = x < kInfinity ? parts.exponent * kLn2 + parts.rest : x;
  return x > 0 ? finite : x == 0 ? -kInfinity : kNan;
}

// For a finite y.
ONEDNN_OPS_INLINE float pow(float x, float y) {
  // y is cut in two so that the large term of y * log2|x| is exact.
  const float y_high = bit_cast<float>(bit_cast<uint32_t>(y) & 0xfffff000);
  const float size = abs(x);
  const LogParts parts = log_parts(size);
  const float high = y_high * parts.exponent;
  const float low = (y - y_high) * parts.exponent + y * (parts.rest * kLog2E);
  const Nearest n = nearest(clamp(high + low, -250.f, 250.f));
  const float fraction = clamp(high - n.value + low, -1.f, 1.f);
  float result = scale(1 + expm1_near_zero(fraction * kLn2), n.integer);

  result = size == 0 ? (y > 0 ? 0.f : kInfinity) : result;
  result = size == kInfinity ? (y > 0 ? kInfinity : 0.f) : result;
  const float of_negative = round(y) != y ? kNan : round(y / 2) != y / 2 ? -1.f : 1.f;
  const bool negative = bit_cast<int32_t>(x) < 0, at_limit = size == 0 || size == kInfinity;
  const float sign = at_limit && of_negative != of_negative ? 1.f : of_negative;
  result *= negative ? sign : 1.f;
  return y == 0 ? 1.f : x != x ? x : result;
}

ONEDNN_OPS_INLINE float logistic(float x) {
  const float e = decay(abs(x));
  return ratio(x > 0 ? 1.f : e, 1 + e);
}

// logistic(x) * (1 - logistic(x)), without the cancellation.
ONEDNN_OPS_INLINE float logistic_slope(float x) {
  const float e = decay(abs(x));
  return ratio(e, (1 + e) * (1 + e));
}

ONEDNN_OPS_INLINE float tanh(float x) {
  const float e = expm1(-2 * abs(x));
  return __builtin_copysignf(e / (2 + e), x);
}

ONEDNN_OPS_INLINE float softplus(float x) { return max(x, 0.f) + log1p(exp(-abs(x))); }

ONEDNN_OPS_INLINE float normal_density(float x) { return 0.398942280f * decay(0.5f * x * x); }

ONEDNN_OPS_INLINE float normal_cdf(float x) {
  // A minimax fit of the tail over exp(-x^2 / 2) on [0, 15], with a relative error of 1e-7.
  const float t = ratio(1, 1 + 0.3125f * abs(x));
  const float tail =
      decay(0.5f * x * x) * t *
      polynomial(t, 0.124635823f, 0.125405028f, 0.105748251f, 0.122017071f, -0.0463119037f,
                 0.204543471f, -0.194840297f, 0.0651784167f, -0.0063758078f);
  return x > 0 ? 1 - tail : tail;
}

}  // namespace onednn_ops::math
