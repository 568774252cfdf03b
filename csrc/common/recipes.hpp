// How each format scales a block. Every recipe is used in the same way:
//
//   Range range;                              for each value: recipe.include(range, value)
//   const auto scale = recipe.scale(range);   as it is stored
//   const auto encode = recipe.encoder(scale);
//   encode(value)                             its low 16 bits are the element's code
//
// A block that holds NaN or Inf gets a NaN scale, and all its codes are 0.
#pragma once
#include "common/math.hpp"
#include "common/small_formats.hpp"

namespace onednn_ops {

// The bits of two magnitudes. As integers they keep their order, with NaN above Inf.
struct Range {
  int32_t above = 0;  // the largest magnitude; if affine, that of the positive values
  int32_t below = 0;  // if affine, that of the negative values

  static constexpr int32_t kInfinity = 0x7f800000;

  ONEDNN_OPS_INLINE void merge(Range other) {
    above = max(above, other.above);
    below = max(below, other.below);
  }
  ONEDNN_OPS_INLINE bool finite() const { return max(above, below) < kInfinity; }
  ONEDNN_OPS_INLINE float amax() const { return bit_cast<float>(above); }
};

struct SymmetricRecipe {
  ONEDNN_OPS_INLINE static void include(Range& range, float value) {
    range.above = max(range.above, bit_cast<int32_t>(value) & INT32_MAX);
  }
};

inline constexpr float kMinScale = 0x1p-126f;

// The correctly rounded quotient of many values by one scale. On a device, a quotient too small for
// any element type may be inexact, and one of zero may lose its sign.
// `AnySize` is for scales so far from 1 that a remainder could underflow.
template <bool AnySize>
class Divisor {
 public:
#ifdef __SYCL_DEVICE_ONLY__
  // A division costs a GPU about ten instructions. With the correctly rounded reciprocal, one
  // correction by the remainder gives the same result.
  ONEDNN_OPS_INLINE explicit Divisor(float scale)
      : factor_(AnySize ? bit_cast<float>((254u << 23) - (bit_cast<uint32_t>(scale) & 0xffu << 23))
                        : 1.f),
        scale_(scale * factor_),
        reciprocal_(1 / scale_) {}

  ONEDNN_OPS_INLINE float operator()(float value) const {
    const float scaled = value * factor_, guess = scaled * reciprocal_;
    return __builtin_fmaf(__builtin_fmaf(-guess, scale_, scaled), reciprocal_, guess);
  }

 private:
  float factor_, scale_, reciprocal_;
#else
  ONEDNN_OPS_INLINE explicit Divisor(float scale) : scale_(scale) {}
  ONEDNN_OPS_INLINE float operator()(float value) const { return value / scale_; }

 private:
  float scale_;
#endif
};

// Encodes `unscale(value)`. A block that is not finite costs its elements no further instruction.
template <class Element, class Unscale>
ONEDNN_OPS_INLINE auto float_encoder(bool finite, Unscale unscale) {
  const float limit = finite ? Element::kLargest : 0.f;
  const uint32_t sign = finite ? Element::kSign : 0;
  return [=](float value) ONEDNN_OPS_INLINE_LAMBDA {
    const uint32_t negative = bit_cast<uint32_t>(value) >> 31;
    return Element::round(at_most(math::abs(unscale(value)), limit)) + negative * sign;
  };
}

// mxfp8, mxfp8_e5m2 and mxfp4.
template <class Element>
struct MxRecipe : SymmetricRecipe {
  using Scale = E8M0;
  static constexpr int kBits = Element::kBits;
  bool ceil = false;  // the least scale under which nothing saturates

  ONEDNN_OPS_INLINE Scale scale(Range range) const {
    const uint32_t largest = bit_cast<uint32_t>(Element::kLargest);
    const uint32_t carry = ceil ? ~largest & 0x7fffff : 0;
    const int32_t field = int32_t((range.above + carry) >> 23) - int32_t((largest >> 23) - 127);
    return {uint8_t(range.finite() ? max(field, 0) : kE8M0Nan)};
  }

  ONEDNN_OPS_INLINE auto encoder(Scale scale) const {
    const float reciprocal = math::power_of_two(127 - scale.bits);
    return float_encoder<Element>(scale.bits != kE8M0Nan,
                                  [=](float value)
                                      ONEDNN_OPS_INLINE_LAMBDA { return value * reciprocal; });
  }
};

// amax / largest, as the formats with a float32 scale have it.
ONEDNN_OPS_INLINE float float_scale(Range range, float largest) {
  const float scale = max(range.amax() / largest, kMinScale);
  return range.above == 0 ? 1.f : range.finite() ? scale : math::kNan;
}

// nvfp4 with one level: the fp recipe.
struct NvRecipe : SymmetricRecipe {
  using Scale = Float8E4M3;
  static constexpr int kBits = 4;

  ONEDNN_OPS_INLINE Scale scale(Range range) const {
    const float wanted = at_most(max(range.amax() / E2M1::kLargest, 0x1p-6f), E4M3::kLargest);
    const uint32_t code = E4M3::round(range.above == 0 ? 1.f : wanted);
    return {uint8_t(range.finite() ? code : kFloat8Nan)};
  }

  ONEDNN_OPS_INLINE auto encoder(Scale scale) const {
    return float_encoder<E2M1>(scale.bits != kFloat8Nan, divisor(scale));
  }

  ONEDNN_OPS_INLINE static Divisor<false> divisor(Scale scale) {
    return Divisor<false>(E4M3::magnitude(scale.bits));
  }
};

// The second level of nvfp4. Its block is a whole matrix, of which only finite values count.
struct TensorScaleRecipe {
  using Scale = float;

  ONEDNN_OPS_INLINE static void include(Range& range, float value) {
    const int32_t magnitude = bit_cast<int32_t>(value) & INT32_MAX;
    range.above = max(range.above, magnitude < Range::kInfinity ? magnitude : 0);
  }
  ONEDNN_OPS_INLINE static float scale(Range range) {
    return float_scale(range, E4M3::kLargest * E2M1::kLargest);
  }
};

// nvfp4 with two levels: the fp recipe on value / tensor_scale.
struct TwoLevelNvRecipe : SymmetricRecipe {
  using Scale = Float8E4M3;
  static constexpr int kBits = 4;
  float tensor_scale;

  ONEDNN_OPS_INLINE Scale scale(Range range) const {
    return NvRecipe{}.scale({bit_cast<int32_t>(range.amax() / tensor_scale) & INT32_MAX});
  }

  ONEDNN_OPS_INLINE auto encoder(Scale scale) const {
    const Divisor<true> first(tensor_scale);
    const Divisor<false> second = NvRecipe::divisor(scale);
    return float_encoder<E2M1>(scale.bits != kFloat8Nan, [=](float value) ONEDNN_OPS_INLINE_LAMBDA {
      return second(first(value));
    });
  }
};

// fp8 and fp8_e5m2.
template <class Element>
struct Float8Recipe : SymmetricRecipe {
  using Scale = float;
  static constexpr int kBits = 8;

  ONEDNN_OPS_INLINE Scale scale(Range range) const { return float_scale(range, Element::kLargest); }
  ONEDNN_OPS_INLINE auto encoder(Scale scale) const {
    return float_encoder<Element>(scale == scale, Divisor<true>(scale));
  }
};

struct Int8Recipe : SymmetricRecipe {
  using Scale = float;
  static constexpr int kBits = 8;

  ONEDNN_OPS_INLINE Scale scale(Range range) const { return float_scale(range, 127); }

  // No value of the block rounds past 127.
  ONEDNN_OPS_INLINE auto encoder(Scale scale) const {
    const Divisor<true> unscale(scale);
    const uint32_t mask = scale == scale ? 0xff : 0;
    return [=](float value)
               ONEDNN_OPS_INLINE_LAMBDA { return math::nearest(unscale(value)).integer & mask; };
  }
};

template <class Step>
struct AffineScale {
  Step step;
  uint8_t zero_point;
};

// int4 and uint8. A bfloat16 step is rounded up, so that the block's range still fits.
template <int Bits, class Step>
struct AffineRecipe {
  using Scale = AffineScale<Step>;
  static constexpr int kBits = Bits, kHighest = (1 << Bits) - 1;

  ONEDNN_OPS_INLINE static void include(Range& range, float value) {
    range.merge({bit_cast<int32_t>(value), bit_cast<int32_t>(value) ^ INT32_MIN});
  }

  ONEDNN_OPS_INLINE Scale scale(Range range) const {
    constexpr int kDropped = 32 - 8 * sizeof(Step);
    constexpr uint32_t kLowBits = (1u << kDropped) - 1;
    const float above = bit_cast<float>(range.above), below = bit_cast<float>(range.below);
    // Halving keeps the width of a huge block finite, and changes nothing else.
    const float factor = above + below < math::kInfinity ? 1.f : 0.5f;
    const float wanted = max((above * factor + below * factor) / (kHighest * factor), kMinScale);
    const uint32_t rounded_up = (bit_cast<uint32_t>(wanted) + kLowBits) & ~kLowBits;
    const float step = (range.above | range.below) == 0 ? 1.f : bit_cast<float>(rounded_up);
    const int32_t zero_point = math::nearest(below / step).integer;
    const float stored = range.finite() ? step : math::kNan;
    const uint8_t stored_point = range.finite() ? zero_point : 0;
    if constexpr (kDropped)
      return {{uint16_t(bit_cast<uint32_t>(stored) >> kDropped)}, stored_point};
    else
      return {stored, stored_point};
  }

  ONEDNN_OPS_INLINE auto encoder(Scale scale) const {
    const float step = widen(scale.step);
    const Divisor<true> unscale(step);
    const int32_t zero_point = scale.zero_point, highest = step == step ? kHighest : 0;
    return [=](float value) ONEDNN_OPS_INLINE_LAMBDA {
      return uint32_t(clamp(math::nearest(unscale(value)).integer + zero_point, 0, highest));
    };
  }
};

using Int4Recipe = AffineRecipe<4, BFloat16>;
using UInt8Recipe = AffineRecipe<8, float>;

}  // namespace onednn_ops
