// Turns two of b's elements, as they are stored, into a pair of 16-bit floats in a register.
#pragma once
#include "common/scaling.hpp"
#include "sycl/gemm/hopper/ptx.hpp"

namespace onednn_ops::gpu::hopper {

// How scales and zero points are applied. In pairs of bfloat16 takes a third fewer instructions,
// and rounds alike where they are exact in that type.
enum class Scaled { kNot, kInPairs, kInFloats };

// int8 goes as uint8: with its top bit flipped, it has a zero point of 128.
template <int32_t Type, int32_t Stored, Scaled How>
struct Dequantizer {
  static constexpr int kBits = bits_of(Stored);
  static constexpr bool kInteger = Stored == kUInt4 || Stored == kUInt8;
  static constexpr bool kScaled = How != Scaled::kNot, kHasZeroPoint = kInteger && kScaled;
  // The most scales that 32 of k can have. Only nvfp4's blocks may be shorter.
  static constexpr int kScalesInVector = Stored == kFloat4E2M1 ? 2 : 1;
  const bool is_signed;

  // A scale and a zero point as `pair` takes them.
  ONEDNN_OPS_INLINE static float scale_entry(float scale) {
    return How == Scaled::kInPairs ? bit_cast<float>(narrow_pair(scale, scale, BFloat16{})) : scale;
  }
  ONEDNN_OPS_INLINE float zero_point_entry(float zero_point) const {
    if (How == Scaled::kInPairs) return scale_entry(143 - zero_point);
    return kBias + (flips() ? 128 : 0) + zero_point;
  }

  // The first element starts at bit `at` of the word. The second follows it, but is 16 bits on if
  // they have 4 bits. `at` must be known at compile time.
  ONEDNN_OPS_INLINE uint32_t pair(uint32_t word, int at, float scale, float zero_point) const {
    if constexpr (Stored == Type) return word;
    if constexpr (How == Scaled::kInPairs)
      return in_pairs(word, at, bit_cast<uint32_t>(scale), bit_cast<uint32_t>(zero_point));
    return in_floats(word, at, kScaled ? scale : 1, kScaled ? zero_point : zero_point_entry(0));
  }

 private:
  // An integer is widened with this added, which takes no conversion.
  static constexpr float kBias = 0x1p23f;

  ONEDNN_OPS_INLINE uint32_t flips() const {
    return Stored == kUInt8 && is_signed ? 0x80808080 : 0;
  }

  // Two e2m1 codes, in the lowest exponents of a 16-bit type.
  template <int MantissaBits>
  ONEDNN_OPS_INLINE static uint32_t spread_e2m1(uint32_t word, int at) {
    constexpr int kLowest = MantissaBits - 1;
    const uint32_t moved = at < kLowest ? word << (kLowest - at) : word >> (at - kLowest);
    return ptx::mask_into(moved, 0x70007 << kLowest, word << (12 - at) & 0x80008000);
  }

  ONEDNN_OPS_INLINE static uint32_t in_pairs(uint32_t word, int at, uint32_t scale,
                                             uint32_t zero_point) {
    constexpr uint32_t k143 = 0x430f430f, k2To126 = 0x7e807e80;
    if (!kInteger)
      return ptx::multiply_pairs(ptx::multiply_pairs(spread_e2m1<7>(word, at), k2To126), scale);
    // Both the element and its zero point are taken from 143, which is exact for any uint8.
    const uint32_t from_143 = ptx::mask_into(word >> at, 0xf000f, k143);
    return ptx::multiply_pairs(ptx::subtract_pairs(zero_point, from_143), scale);
  }

  ONEDNN_OPS_INLINE uint32_t in_floats(uint32_t word, int at, float scale, float zero_point) const {
    float values[2];
    uint32_t halves = 0;
    if (Stored == kFloat8E4M3) halves = ptx::e4m3_to_halves(word >> at);
    if (Stored == kFloat8E5M2) halves = __nvvm_prmt(word, 0, at ? 0x3424 : 0x1404);
    if (Stored == kFloat4E2M1) halves = spread_e2m1<10>(word, at);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t bias = bit_cast<uint32_t>(kBias);
      const uint32_t biased = kBits == 4 ? ptx::mask_into(word >> (at + 16 * i), 15, bias)
                                         : __nvvm_prmt(word ^ flips(), bias, 0x7650 + at / 8 + i);
      const float unit = Stored == kFloat4E2M1 ? 0x1p14f : 1.f;
      values[i] = kInteger ? bit_cast<float>(biased) - zero_point
                           : widen(Float16{uint16_t(halves >> 16 * i)}) * unit;
    }
    return narrow_pair(values[0] * scale, values[1] * scale, Element<Type>{});
  }
};

// Calls `body(dequantizer)`, so that the loop in it has no choice left to make. Scales are seldom
// absent where b is not dense along k, so that case has no loop of its own.
template <int32_t Type, bool DenseK, bool AlsoFloats, class Body>
ONEDNN_OPS_INLINE void with_dequantizer(const Gemm& p, Body body) {
  const Matrix &scale = p.b_scaling.scale.values, &zero_point = p.b_scaling.zero_point.values;
  const bool plain = DenseK && !is_scaled(p.b_scaling), is_signed = p.b.type == kInt8;
  const bool exact = (!scale.data || (scale.type != kFloat32 && scale.type != kFloat16)) &&
                     (!zero_point.data || zero_point.type == kUInt8);
  constexpr bool kPairs = Type == kBFloat16;
  if (p.b.type == kUInt4 && kPairs && exact)
    body(Dequantizer<Type, kUInt4, Scaled::kInPairs>{});
  else if (p.b.type == kUInt4)
    body(Dequantizer<Type, kUInt4, Scaled::kInFloats>{});
  else if (p.b.type == kFloat4E2M1)  // e2m1's scales are all exact in bfloat16
    body(Dequantizer<Type, kFloat4E2M1, (kPairs ? Scaled::kInPairs : Scaled::kInFloats)>{});
  else if (p.b.type == kFloat8E4M3 && plain)
    body(Dequantizer<Type, kFloat8E4M3, Scaled::kNot>{});
  else if (p.b.type == kFloat8E4M3)
    body(Dequantizer<Type, kFloat8E4M3, Scaled::kInFloats>{});
  else if (p.b.type == kFloat8E5M2)
    body(Dequantizer<Type, kFloat8E5M2, Scaled::kInFloats>{});
  else if (AlsoFloats && p.b.type == Type)
    body(Dequantizer<Type, (AlsoFloats ? Type : kUInt8), Scaled::kNot>{});
  else if (plain)
    body(Dequantizer<Type, kUInt8, Scaled::kNot>{is_signed});
  else
    body(Dequantizer<Type, kUInt8, Scaled::kInFloats>{is_signed});
}

}  // namespace onednn_ops::gpu::hopper
