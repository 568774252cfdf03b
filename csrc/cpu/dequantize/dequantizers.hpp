// Dequantizes dense 8-bit and 4-bit elements in registers. A dequantizer is made for one block's
// zero point and scale, and each call gives kVecs vectors of (element - zero point) * scale /
// kDivisor.
#pragma once
#include "cpu/dequantize/part.hpp"
#include "cpu/simd/narrow.hpp"

namespace onednn_ops::cpu {

// Elements are dequantized this many at a time.
inline constexpr int kStep = 32;

struct InOrder {
  static constexpr int kBits = 8, kBlock = kStep;
  static constexpr float kDivisor = 1;
  // Whether applying the scale takes more than two vector multiplications a step.
  static constexpr bool kMultiplies = false;
  // Whether bfloat16 holds every value, and none is tiny.
  static constexpr bool kFitsPairs = false;
  // The index of the element that a lane receives.
  static constexpr int element_in(int lane) { return lane; }
};

template <class Byte, bool Scaled>
struct IntegerDequantizer : InOrder {
  static constexpr int kVecs = 1;
  static constexpr bool kMultiplies = Scaled && kLanes < 16, kFitsPairs = !Scaled;
  float point, scale;

  ONEDNN_OPS_INLINE IntegerDequantizer(float point, float scale) : point(point), scale(scale) {}
  ONEDNN_OPS_INLINE void operator()(const uint8_t* from, Vec (&to)[1]) const {
    to[0] = to_floats(load_integers(reinterpret_cast<const Byte*>(from)));
    if (Scaled) to[0] = (to[0] - point) * scale;
  }
};

// By way of float16, whose conversion takes subnormals at full speed.
template <class Byte, bool Scaled>
struct Float8Dequantizer : InOrder {
  static constexpr bool kE4M3 = std::is_same_v<Byte, Float8E4M3>;
  static constexpr int kVecs = 2;
  static constexpr bool kMultiplies = Scaled && kLanes < 16, kFitsPairs = !Scaled;
  static constexpr float kDivisor = kE4M3 ? 256 : 1;  // the exponents' biases differ by 8
  float scale;

  ONEDNN_OPS_INLINE Float8Dequantizer(float, float scale) : scale(scale) {}
  ONEDNN_OPS_INLINE void operator()(const uint8_t* from, Vec (&to)[2]) const {
    Halves halves = load_halves(from) << (kE4M3 ? 7 : 8);
    // The exponent's top bit holds a copy of the sign, and must be set for NaN alone. That is the
    // one code from which an increment carries into it.
    if (kE4M3) halves ^= (halves + 0x80) & 0x4000;
    widen_halves(halves, to);
    if (Scaled) to[0] *= scale, to[1] *= scale;
  }
};

// Every lane gets a copy of a word of eight codes, and shifts its own to the bottom.
struct Nibbles : InOrder {
  static constexpr int kBits = 4, kVecs = 1, kWords = ceil_div(kLanes, 8);
  static constexpr int element_in(int lane) { return lane % kWords * 8 + lane / kWords; }

  // The bits above each code are other codes.
  ONEDNN_OPS_INLINE static Words codes(const uint8_t* from) {
    using Packed = std::conditional_t<kWords == 2, uint64_t, uint32_t>;
    typedef Packed Copies __attribute__((vector_size(sizeof(Words))));
    Packed packed = 0;
    std::memcpy(&packed, from, kLanes / 2);
    return Words(Copies{} + packed) >> each_lane<Words>([](uint32_t i) { return i / kWords * 4; });
  }
};

// Where a vector holds all 16 values, the zero point and the scale go into that table.
struct UInt4Dequantizer : Nibbles {
  float point, scale;

  ONEDNN_OPS_INLINE UInt4Dequantizer(float point, float scale) : point(point), scale(scale) {}
  ONEDNN_OPS_INLINE Vec table() const {
    return (each_lane<Vec>([](int i) { return float(i); }) - point) * scale;
  }
  ONEDNN_OPS_INLINE void operator()(const uint8_t* from, Vec (&to)[1]) const {
    if constexpr (kLanes == 16)
      to[0] = look_up(table(), codes(from));
    else
      to[0] = (to_floats(Ints(codes(from) & 15)) - point) * scale;
  }
};

template <int Block>
struct E2M1Dequantizer : Nibbles {
  static constexpr int kBlock = Block;
  float scale;

  ONEDNN_OPS_INLINE E2M1Dequantizer(float, float scale) : scale(scale) {}
  ONEDNN_OPS_INLINE Vec table() const {
    return each_lane<Vec>([](int i) ONEDNN_OPS_INLINE_LAMBDA { return widen_e2m1(i); }) * scale;
  }
  ONEDNN_OPS_INLINE void operator()(const uint8_t* from, Vec (&to)[1]) const {
    const Words code = codes(from);
    if constexpr (kLanes == 16) {
      to[0] = look_up(table(), code);
    } else if constexpr (kLanes == 8) {
      // The table has the magnitudes, and cancels the three bits that the sign brings along.
      const Words marked = Words(table()) ^ each_lane<Words>([](uint32_t i) { return i << 28; });
      to[0] = Vec(Words(look_up(Vec(marked), code)) ^ code << 28);
    } else {
      float values[kLanes];
      ONEDNN_OPS_EACH_LANE
      for (int i = 0; i < kLanes; ++i) values[i] = widen_e2m1(code[i]);
      to[0] = load(values) * scale;
    }
  }
};

// Calls `body(offset, vector)` for each vector of the step at `bytes`, which starts at element
// `first` of its row. `points` and `scales` give the value for an element.
template <class Dequantizer, class Points, class Scales, class Body>
ONEDNN_OPS_INLINE void dequantize_step(const uint8_t* bytes, int64_t first, Points points,
                                       Scales scales, Body body) {
#pragma GCC unroll 2
  for (int block = 0; block < kStep; block += Dequantizer::kBlock) {
    const Dequantizer dequantize_next(points(first + block), scales(first + block));
#pragma GCC unroll 4
    for (int at = block; at < block + Dequantizer::kBlock; at += Dequantizer::kVecs * kLanes) {
      Vec values[Dequantizer::kVecs];
      dequantize_next(bytes + at * Dequantizer::kBits / 8, values);
#pragma GCC unroll 2
      for (int i = 0; i < Dequantizer::kVecs; ++i) body(at + i * kLanes, values[i]);
    }
  }
}

// Whether some dequantizer reads the elements of the part's rows.
inline bool has_dequantizer(const Part& part) {
  const int32_t type = part.matrix.type;
  return bits_of(type) <= 8 && type != kE8M0 && part.matrix.col_stride == 1 &&
         !(is_4_bit(type) && part.col % 2);
}

// Whether that dequantizer can also apply the part's scaling.
inline bool dequantizer_applies_scales(const Part& part) {
  const int32_t type = part.matrix.type;
  const auto fits = [&](const Blocks& blocks) {
    const int64_t width = block_width(blocks);
    return is_power_of_two(width) && width >= (type == kFloat4E2M1 ? kStep / 2 : kStep);
  };
  return part.col % kStep == 0 && fits(part.scaling.scale) && fits(part.scaling.zero_point) &&
         (is_small_integer(type) || !part.scaling.zero_point.values.data);
}

// Calls `body` with a null pointer to the dequantizer for the part.
template <class Body>
ONEDNN_OPS_INLINE void with_dequantizer(const Part& part, Body body) {
  const bool scaled = is_scaled(part.scaling);
  switch (part.matrix.type) {
    case kInt8:
      if (!scaled) return body((IntegerDequantizer<int8_t, false>*)nullptr);
      return body((IntegerDequantizer<int8_t, true>*)nullptr);
    case kUInt8:
      return body((IntegerDequantizer<uint8_t, true>*)nullptr);
    case kFloat8E4M3:
      if (!scaled) return body((Float8Dequantizer<Float8E4M3, false>*)nullptr);
      return body((Float8Dequantizer<Float8E4M3, true>*)nullptr);
    case kFloat8E5M2:
      return body((Float8Dequantizer<Float8E5M2, true>*)nullptr);
    case kUInt4:
      return body((UInt4Dequantizer*)nullptr);
    default:
      if (block_width(part.scaling.scale) < kStep)
        return body((E2M1Dequantizer<kStep / 2>*)nullptr);
      return body((E2M1Dequantizer<kStep>*)nullptr);
  }
}

}  // namespace onednn_ops::cpu
