// The float types, and conversion to and from float32: to nearest, ties to even, with subnormals.
// Nothing here branches, so loops over these functions vectorise.
#pragma once
#include <type_traits>

#include "common/base.hpp"

namespace onednn_ops {

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <int32_t Type>
using Element = std::conditional_t<Type == kBFloat16, BFloat16, Float16>;

ONEDNN_OPS_INLINE float widen(float value) { return value; }
ONEDNN_OPS_INLINE float widen(BFloat16 value) {
  return bit_cast<float>(uint32_t{value.bits} << 16);
}

ONEDNN_OPS_INLINE void narrow(float value, float& to) { to = value; }
ONEDNN_OPS_INLINE void narrow(float value, BFloat16& to) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  const uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
  to.bits = (value != value ? 0x7fc00000 : rounded) >> 16;
}

#ifdef __NVPTX__

ONEDNN_OPS_INLINE uint32_t narrow_pair(float low, float high, BFloat16) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
ONEDNN_OPS_INLINE uint32_t narrow_pair(float low, float high, Float16) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

#endif
#ifdef __SYCL_DEVICE_ONLY__

ONEDNN_OPS_INLINE float widen(Float16 value) { return bit_cast<_Float16>(value.bits); }
ONEDNN_OPS_INLINE void narrow(float value, Float16& to) {
  to.bits = bit_cast<uint16_t>(static_cast<_Float16>(value));
}

#else

inline constexpr uint32_t kFloat16Rebias = (127 - 15) << 23;

ONEDNN_OPS_INLINE float widen(Float16 value) {
  const int32_t magnitude = value.bits & 0x7fff;
  const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 : 1) * kFloat16Rebias;
  const uint32_t subnormal = bit_cast<uint32_t>(magnitude * 0x1p-24f);
  return bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | (value.bits & 0x8000u) << 16);
}

ONEDNN_OPS_INLINE void narrow(float value, Float16& to) {
  const float magnitude = __builtin_fabsf(value);
  const uint32_t bits = bit_cast<uint32_t>(magnitude);
  const uint32_t normal = (bits - kFloat16Rebias + 0xfff + (bits >> 13 & 1)) >> 13;
  // Beside 0.5, float32 has float16's subnormal spacing, so the addition does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(magnitude + 0.5f) - bit_cast<uint32_t>(0.5f);
  const uint32_t number = magnitude < 0x1p-14f ? subnormal : min(normal, 0x7c00u);
  to.bits = (value != value ? 0x7e00 : number) | (bit_cast<uint32_t>(value) >> 16 & 0x8000);
}

#endif

// Calls `body` with a value of the float type that `type` names.
template <class Body>
ONEDNN_OPS_INLINE void with_float_type(int32_t type, Body body) {
  if (type == kBFloat16)
    body(BFloat16{});
  else if (type == kFloat16)
    body(Float16{});
  else
    body(float{});
}

ONEDNN_OPS_INLINE constexpr int float_bytes(int32_t type) { return type == kFloat32 ? 4 : 2; }

}  // namespace onednn_ops
