// The 8-bit and 4-bit types and int32, and conversion to and from float32: to nearest, ties to
// even, with subnormals, and saturating. Nothing here branches or makes a float32 subnormal by
// arithmetic.
#pragma once
#include "common/formats.hpp"

namespace onednn_ops {

using std::int8_t;
using std::uint8_t;

struct Float8E4M3 {
  uint8_t bits;
};
struct Float8E5M2 {
  uint8_t bits;
};
// 2^(bits - 127), or NaN for 255.
struct E8M0 {
  uint8_t bits;
};

// Gives `limit` for NaN, which either form does in one instruction.
ONEDNN_OPS_INLINE float at_most(float value, float limit) {
#ifdef __SYCL_DEVICE_ONLY__
  return __builtin_fminf(value, limit);
#else
  return value < limit ? value : limit;
#endif
}

// A float of `Bits` bits, the highest of which is the sign.
template <int Bits, int MantissaBits, int Bias, int Largest>
struct SmallFloat {
  static constexpr int kBits = Bits;
  static constexpr uint32_t kSign = 1 << (Bits - 1);
  static constexpr float kLargest = Largest;

  // For a finite code without its sign.
  ONEDNN_OPS_INLINE static float magnitude(uint32_t code) {
    const float as_normal = bit_cast<float>((code << kDropped) + ((kMinField - 1) << 23));
    // The second is the value of a subnormal code, and is the smaller for those alone.
    return at_most(as_normal, 2 * as_normal - bit_cast<float>(kMinField << 23));
  }

  // For a magnitude in [0, kLargest]. The code is the low 16 bits of the result.
  ONEDNN_OPS_INLINE static uint32_t round(float magnitude) {
    // The addend's spacing is this type's at `magnitude`, so the addition does the rounding.
    // Its low bits hold the code's exponent, into which the mantissa may carry.
    const uint32_t field = max(bit_cast<uint32_t>(magnitude) >> 23, kMinField);
    const uint32_t addend = ((field + kDropped) << 23) + ((field - kMinField) << MantissaBits);
    return bit_cast<uint32_t>(magnitude + bit_cast<float>(addend));
  }

  ONEDNN_OPS_INLINE static uint32_t code(float value, uint32_t code_of_nan) {
    const uint32_t number = round(at_most(__builtin_fabsf(value), kLargest)) & (kSign - 1);
    return value != value ? code_of_nan : number | (bit_cast<uint32_t>(value) >> 31) * kSign;
  }

  ONEDNN_OPS_INLINE static float with_sign(float magnitude, uint32_t code) {
    return bit_cast<float>(bit_cast<uint32_t>(magnitude) | (code & kSign) << (32 - Bits));
  }

 private:
  static constexpr int kDropped = 23 - MantissaBits;
  static constexpr uint32_t kMinField = 128 - Bias;  // of the least normal value, as a float32
};

using E4M3 = SmallFloat<8, 3, 7, 448>;
using E5M2 = SmallFloat<8, 2, 15, 57344>;
using E2M1 = SmallFloat<4, 1, 1, 6>;

inline constexpr uint8_t kFloat8Nan = 0x7f, kE8M0Nan = 0xff;

ONEDNN_OPS_INLINE float widen(Float8E4M3 value) {
  const uint32_t code = value.bits & 0x7f;
  const float magnitude = code == kFloat8Nan ? __builtin_nanf("") : E4M3::magnitude(code);
  return E4M3::with_sign(magnitude, value.bits);
}
ONEDNN_OPS_INLINE float widen(Float8E5M2 value) {
  return widen(Float16{uint16_t(value.bits << 8)});
}
ONEDNN_OPS_INLINE float widen(E8M0 value) {
  // The top mantissa bit makes 2^-127 of zero, and NaN of infinity.
  const bool at_an_end = value.bits == 0 || value.bits == kE8M0Nan;
  return bit_cast<float>(uint32_t{value.bits} << 23 | (at_an_end ? 1u << 22 : 0));
}
// Only the low four bits of `code` count.
ONEDNN_OPS_INLINE float widen_e2m1(uint32_t code) {
  return E2M1::with_sign(E2M1::magnitude(code & 7), code);
}
ONEDNN_OPS_INLINE float widen(int8_t value) { return value; }
ONEDNN_OPS_INLINE float widen(uint8_t value) { return value; }
ONEDNN_OPS_INLINE float widen(int32_t value) { return value; }

ONEDNN_OPS_INLINE void narrow(float value, Float8E4M3& to) {
  to.bits = E4M3::code(value, kFloat8Nan);
}
ONEDNN_OPS_INLINE void narrow(float value, Float8E5M2& to) {
  to.bits = E5M2::code(value, kFloat8Nan);
}
// This one truncates the magnitude. Infinity becomes NaN.
ONEDNN_OPS_INLINE void narrow(float value, E8M0& to) { to.bits = bit_cast<uint32_t>(value) >> 23; }

// The types below have no NaN, and give 0 for it.
ONEDNN_OPS_INLINE int32_t round_within(float value, float low, float high) {
  return int32_t(__builtin_rintf(value != value ? 0.f : clamp(value, low, high)));
}
ONEDNN_OPS_INLINE void narrow(float value, int8_t& to) { to = round_within(value, -128, 127); }
ONEDNN_OPS_INLINE void narrow(float value, uint8_t& to) { to = round_within(value, 0, 255); }
ONEDNN_OPS_INLINE void narrow(float value, int32_t& to) {
  const int32_t within = round_within(value, -0x1p31f, 0x1p31f - 128);
  to = value >= 0x1p31f ? INT32_MAX : within;
}

}  // namespace onednn_ops
