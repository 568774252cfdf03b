// Turns a block of b, as it is stored, into wgmma's first operand in a warp group's registers.
// block_values.hpp says which elements a lane has.
#pragma once
#include "sycl/hopper/block_values.hpp"

namespace onednn_ops::gpu::hopper {

using Fragments = uint32_t[kSlices][4];

// How scales and zero points are applied. In pairs of bfloat16 takes a third fewer instructions,
// and rounds alike where they are exact in that type.
enum class Scaled { kNot, kInPairs, kInFloats };

// int8 goes as uint8: with its top bit flipped, it has a zero point of 128.
template <int32_t Type, bool DenseK, int32_t Stored, Scaled How>
struct Expansion {
  static constexpr int kBits = bits_of(Stored);
  static constexpr bool kInteger = Stored == kUInt4 || Stored == kUInt8, kScaled = How != Scaled::kNot;
  // An integer is widened with this added, which takes no conversion.
  static constexpr float kBias = 0x1p23f;
  const bool is_signed;

  ONEDNN_OPS_INLINE static float scale_entry(float scale) {
    return How == Scaled::kInPairs ? bit_cast<float>(narrow_pair(scale, scale, BFloat16{})) : scale;
  }
  ONEDNN_OPS_INLINE float zero_point_entry(float zero_point) const {
    return How == Scaled::kInPairs ? scale_entry(zero_point) : kBias + (flip() ? 128 : 0) + zero_point;
  }

  // `block` is a local address, and `warp` counts within the warp group.
  ONEDNN_OPS_INLINE void operator()(uint32_t block, int warp, int lane, const float (&scales)[kPairs],
                                    const float (&zero_points)[kPairs], Fragments& fragments) const {
    const uint32_t col = 16 * warp + column_of<DenseK>(lane, 0), k = lane % 4 * 2;
    const uint32_t start = block + (DenseK ? swizzled(col, k) : swizzled(k, col));
    uint32_t pairs[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const uint32_t place = DenseK ? swizzled(i % 2 * 8, i / 2 * 8) : swizzled(i / 2 * 8 + i % 2, 0);
      pairs[i] = ptx::load_local<2 * kBits>((start ^ (place & 0x70)) + (place & ~0x70));
    }
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if constexpr (How == Scaled::kInPairs)
        pairs[i] = in_pairs(pairs[i], bit_cast<uint32_t>(scales[i]), bit_cast<uint32_t>(zero_points[i]));
      else if constexpr (Stored != Type)
        pairs[i] = in_floats(pairs[i], kScaled ? scales[i] : 1, kScaled ? zero_points[i] : zero_point_entry(0));
    }
    // wgmma's pairs lie along k.
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      fragments[i / 4][i % 4] = DenseK ? pairs[i] : __nvvm_prmt(pairs[i & ~1], pairs[i | 1], i % 2 ? 0x7632 : 0x5410);
  }

 private:
  ONEDNN_OPS_INLINE uint32_t flip() const { return Stored == kUInt8 && is_signed ? 0x80 : 0; }

  // The place of an element of a line, in TMA's swizzle. It is linear in the bits of both.
  ONEDNN_OPS_INLINE static constexpr uint32_t swizzled(uint32_t line, uint32_t element) {
    const uint32_t offset = (line * kLine + element) * kBits / 8;
    return offset ^ (offset >> 7 & (kBits / 2 - 1)) << 4;
  }

  // Two e2m1 codes, in the lowest exponents of a 16-bit type.
  template <int MantissaBits>
  ONEDNN_OPS_INLINE static uint32_t spread_e2m1(uint32_t byte) {
    constexpr int kShift = MantissaBits - 1;
    return ptx::mask_into(byte * (0x1001 << kShift), 0x70007 << kShift, byte * (0x1001 << 12) & 0x80008000);
  }

  ONEDNN_OPS_INLINE static uint32_t in_pairs(uint32_t byte, uint32_t scale, uint32_t zero_point) {
    constexpr uint32_t k128 = 0x43004300, k2To126 = 0x7e807e80;
    const uint32_t values =
        kInteger ? ptx::subtract_pairs(ptx::subtract_pairs(ptx::mask_into(byte * 0x1001, 0xf000f, k128), k128), zero_point)
                 : ptx::multiply_pairs(spread_e2m1<7>(byte), k2To126);
    return ptx::multiply_pairs(values, scale);
  }

  ONEDNN_OPS_INLINE uint32_t in_floats(uint32_t pair, float scale, float zero_point) const {
    float low, high;
    if constexpr (kInteger) {
      const uint32_t bias = bit_cast<uint32_t>(kBias) | flip();
      low = bit_cast<float>((pair & ((1 << kBits) - 1)) ^ bias) - zero_point;
      high = bit_cast<float>(pair >> kBits ^ bias) - zero_point;
    } else {
      if (Stored == kFloat8E4M3) pair = ptx::e4m3_to_halves(pair);
      if (Stored == kFloat8E5M2) pair = __nvvm_prmt(pair, 0, 0x1404);
      if (Stored == kFloat4E2M1) pair = spread_e2m1<10>(pair);
      const float unit = Stored == kFloat4E2M1 ? 0x1p14f : 1.f;
      low = widen(Float16{uint16_t(pair)}) * unit, high = widen(Float16{uint16_t(pair >> 16)}) * unit;
    }
    return narrow_pair(low * scale, high * scale, Element<Type>{});
  }
};

// Calls `body(expansion)`, so that the loop in it has no choice left to make.
template <int32_t Type, bool DenseK, int MostBits, class Body>
ONEDNN_OPS_INLINE void with_expansion(const Product& p, Body body) {
  const Matrix &scale = p.b_scaling.scale.values, &zero_point = p.b_scaling.zero_point.values;
  const bool scaled = is_scaled(p.b_scaling), is_signed = p.b.type == kInt8;
  const bool exact = (!scale.data || (scale.type != kFloat32 && scale.type != kFloat16)) &&
                     (!zero_point.data || zero_point.type != kInt32);
  const bool in_pairs = Type == kBFloat16 && exact;
  if (p.b.type == kUInt4 && in_pairs)
    body(Expansion<Type, DenseK, kUInt4, Scaled::kInPairs>{});
  else if (p.b.type == kUInt4)
    body(Expansion<Type, DenseK, kUInt4, Scaled::kInFloats>{});
  else if (p.b.type == kFloat4E2M1 && Type == kBFloat16)  // its formats' scales are all exact
    body(Expansion<Type, DenseK, kFloat4E2M1, Scaled::kInPairs>{});
  else if (p.b.type == kFloat4E2M1)
    body(Expansion<Type, DenseK, kFloat4E2M1, Scaled::kInFloats>{});
  else if (p.b.type == kFloat8E4M3 && !scaled && DenseK)
    body(Expansion<Type, DenseK, kFloat8E4M3, Scaled::kNot>{});
  else if (p.b.type == kFloat8E4M3)
    body(Expansion<Type, DenseK, kFloat8E4M3, Scaled::kInFloats>{});
  else if (p.b.type == kFloat8E5M2)
    body(Expansion<Type, DenseK, kFloat8E5M2, Scaled::kInFloats>{});
  else if (MostBits == 16 && p.b.type == Type)
    body(Expansion<Type, DenseK, Type, Scaled::kNot>{});
  else if (!scaled && DenseK)
    body(Expansion<Type, DenseK, kUInt8, Scaled::kNot>{is_signed});
  else
    body(Expansion<Type, DenseK, kUInt8, Scaled::kInFloats>{is_signed});
}

}  // namespace onednn_ops::gpu::hopper
