// Turns a block of b, as it is stored, into wgmma's first operand in a warp group's registers.
//
// A warp has 16 of the block's columns, and lane 4 g + t has two of them. Of each 16 of k it has
// 2t, 2t + 1, 2t + 8 and 2t + 9. It reads those as four pairs, whose two elements are neighbours in
// memory and share their scale.
#pragma once
#include "common/scaling.hpp"
#include "sycl/hopper/ptx.hpp"
#include "sycl/hopper/shapes.hpp"

namespace onednn_ops::gpu::hopper {

// Within the warp's 16.
template <bool DenseK>
ONEDNN_OPS_INLINE int column_of(int lane, int which) {
  return DenseK ? lane / 4 + 8 * which : lane / 4 * 2 + which;
}

// A warp's scales or zero points for kLine of k. Each lane loads two, a step ahead of their use.
template <bool DenseK>
class BlockValues {
 public:
  ONEDNN_OPS_INLINE BlockValues(const Blocks& blocks, const Product& p, int group, int warp_col,
                                int lane)
      : blocks_(blocks) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int col = lesser<int>(warp_col + (DenseK ? column_of<true>(lane, i) : 0), p.n - 1);
      starts_[i] = !blocks.values.data ? 0 : offset_of(blocks, group, 0, col);
    }
  }

  // The plan lets through only blocks whose size along k is a power of two.
  ONEDNN_OPS_INLINE void load(int k, int last_k, int lane) {
    const Matrix& values = blocks_.values;
    if (!values.data) return;
    const int shift = lesser(__builtin_ctzll(blocks_.rows), 31), bits = bits_of(values.type);
    const auto load_as = [&](auto type) ONEDNN_OPS_INLINE_LAMBDA {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t at = lesser(k + (DenseK ? lane % 4 * 16 : lane + 32 * i), last_k) >> shift;
        bits_[i] = ptx::load_ahead(static_cast<const decltype(type)*>(values.data) + starts_[i] +
                                   at * uint32_t(values.row_stride));
      }
    };
    bits == 8 ? load_as(uint8_t{}) : bits == 16 ? load_as(uint16_t{}) : load_as(uint32_t{});
  }

  ONEDNN_OPS_INLINE void widen_to(float (&values)[2], float absent) const {
    values[0] = values[1] = absent;
    if (blocks_.values.data) widen_bits(blocks_.values.type, bits_, values);
  }

  // The value for a slice's pair, from the lane that holds it.
  ONEDNN_OPS_INLINE static float pick(const float (&values)[2], int lane, int slice, int pair) {
    if (DenseK) return ptx::from_lane(values[pair % 2], lane / 4 * 4 + slice);
    return ptx::from_lane(values[slice / 2], slice % 2 * 16 + pair / 2 * 8 + lane % 4 * 2 + pair % 2);
  }

 private:
  const Blocks& blocks_;
  uint32_t starts_[2], bits_[2] = {};
};

// A pair's bits as two floats. An integer comes with kIntegerBias added, which costs no conversion.
inline constexpr float kIntegerBias = 0x1p23f;

template <int32_t Stored>
ONEDNN_OPS_INLINE void widen_pair(uint32_t pair, float (&values)[2]) {
  constexpr int kBits = bits_of(Stored);
  using Half = std::conditional_t<Stored == kBFloat16, BFloat16, Float16>;
  if constexpr (Stored == kUInt4 || Stored == kUInt8) {
    values[0] = bit_cast<float>(bit_cast<uint32_t>(kIntegerBias) | (pair & ((1 << kBits) - 1)));
    values[1] = bit_cast<float>(bit_cast<uint32_t>(kIntegerBias) + (pair >> kBits));
  } else {
    if (Stored == kFloat8E4M3) pair = ptx::e4m3_to_halves(pair);
    if (Stored == kFloat8E5M2) pair = (pair & 0xff) << 8 | (pair & 0xff00) << 16;
    // In float16's lowest exponents, the codes stand for 2^-14 of their values.
    if (Stored == kFloat4E2M1)
      pair = ptx::multiply_halves((pair * (0x1001 << 9) & 0x0e000e00) | (pair * (0x1001 << 12) & 0x80008000), 0x74007400);
    values[0] = widen(Half{uint16_t(pair)}), values[1] = widen(Half{uint16_t(pair >> 16)});
  }
}

template <int32_t Type, bool DenseK>
struct Expansion {
  static constexpr int kSlices = kLine / 16;
  using Values = BlockValues<DenseK>;
  uint32_t fragments[kSlices][4];

  // `block` is a local address, and `warp` counts within the warp group.
  template <int MostBits>
  ONEDNN_OPS_INLINE void expand(int32_t stored, uint32_t block, int warp, int lane,
                                const float (&scales)[2], const float (&zero_points)[2]) {
    const auto as = [&](auto kind) ONEDNN_OPS_INLINE_LAMBDA { expand_as<kind>(block, warp, lane, scales, zero_points, stored == kInt8); };
    if (stored == kUInt4)
      as(std::integral_constant<int32_t, kUInt4>{});
    else if (stored == kFloat4E2M1)
      as(std::integral_constant<int32_t, kFloat4E2M1>{});
    else if (stored == kFloat8E4M3)
      as(std::integral_constant<int32_t, kFloat8E4M3>{});
    else if (stored == kFloat8E5M2)
      as(std::integral_constant<int32_t, kFloat8E5M2>{});
    else if (MostBits == 16 && stored == Type)
      as(std::integral_constant<int32_t, Type>{});
    else
      as(std::integral_constant<int32_t, kUInt8>{});
  }

 private:
  // The place of an element of a line, in TMA's swizzle. It is linear in the bits of both.
  template <int Bits>
  ONEDNN_OPS_INLINE static constexpr uint32_t swizzled(uint32_t line, uint32_t element) {
    const uint32_t offset = (line * kLine + element) * Bits / 8;
    return offset ^ (offset >> 7 & (Bits / 2 - 1)) << 4;
  }

  // Flipping the top bit makes an int8 a uint8 with a zero point of 128.
  template <int32_t Stored>
  ONEDNN_OPS_INLINE void expand_as(uint32_t block, int warp, int lane, const float (&scales)[2],
                                   const float (&zero_points)[2], bool is_signed) {
    constexpr int kBits = bits_of(Stored);
    constexpr bool kInteger = Stored == kUInt4 || Stored == kUInt8;
    const uint32_t col = 16 * warp + column_of<DenseK>(lane, 0), k = lane % 4 * 2;
    const uint32_t start = block + (DenseK ? swizzled<kBits>(col, k) : swizzled<kBits>(k, col));
    const uint32_t flip = Stored == kUInt8 && is_signed ? 0x8080 : 0;
    const float bias = kIntegerBias + (flip ? 128 : 0);
    const float offsets[2] = {bias + zero_points[0], bias + zero_points[1]};

    uint32_t pairs[kSlices][4];
#pragma unroll
    for (int i = 0; i < kSlices * 4; ++i) {
      const uint32_t place = DenseK ? swizzled<kBits>(i % 2 * 8, i / 2 * 8) : swizzled<kBits>(i / 2 * 8 + i % 2, 0);
      pairs[i / 4][i % 4] = ptx::load_local<2 * kBits>((start ^ (place & 0x70)) + (place & ~0x70)) ^ flip;
    }
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      float values[4][2], scale[4], offset[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool same = DenseK && i >= 2;  // the same column, 8 further along k
        scale[i] = same ? scale[i % 2] : kBits == 16 ? 1.f : Values::pick(scales, lane, slice, i);
        offset[i] = same ? offset[i % 2] : kInteger ? Values::pick(offsets, lane, slice, i) : 0.f;
        widen_pair<Stored>(pairs[slice][i], values[i]);
#pragma unroll
        for (float& value : values[i]) value = (value - offset[i]) * scale[i];
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        fragments[slice][i] =
            DenseK ? narrow_pair(values[i][0], values[i][1], Element<Type>{})
                   : narrow_pair(values[i / 2 * 2][i % 2], values[i / 2 * 2 + 1][i % 2], Element<Type>{});
    }
  }
};

}  // namespace onednn_ops::gpu::hopper
