// Dequantizes a whole vector of dense 8-bit or 4-bit elements exactly, without its scales: to pairs
// of bfloat16 where the processor multiplies them, and otherwise to floats. A lane's elements are
// of one block, so its scale can be applied to their sum. That takes fewer instructions than
// dequantizers.hpp, but not every a.
//
//   split(codes, points, parts)   does the work that a step's kVecs vectors share
//   weights(parts, i)             gives one of them, divided by kDivisor
//   multiply(x, weights), multiply_add(accumulators, x, weights)
//   pack_a(from, to)              puts a step's floats in that order; false if a sum would change
//   met_nan()                     whether it has taken a NaN for a number
#pragma once
#include "cpu/gemm/arithmetic.hpp"
#include "cpu/simd/shuffles.hpp"

namespace onednn_ops::cpu {

// Repeats each zero point of 4-bit codes in the four bytes of its float, and overwrites up to a
// vector more. False if one is outside the codes' range.
inline bool points_to_bytes(float* points, int count) {
  const Words low_byte = each_lane<Words>([](uint32_t lane) { return lane % 4 * 0x04040404; });
  store(points + count, Vec{});
  Words all = {};
  for (int i = 0; i < count; i += kLanes) {
    const Words point = Words(to_integers(load(points + i)));
    all |= point;
    store(points + i, Vec(look_up_near(Bytes(point), Bytes(low_byte))));
  }
  return !any(all >> 4);
}

// The low (0) or high nibbles of all bytes.
ONEDNN_OPS_INLINE Bytes nibbles(Bytes codes, int high) {
  return Bytes(Halves(codes) >> 4 * high) & 15;
}

struct LaneDequantizer {
  static constexpr float kDivisor = 1;
  static constexpr bool kHasPoints = false;
  // Whether `weights` is faster from parts that are in memory.
  static constexpr bool kReloads = false;
  static constexpr bool met_nan() { return false; }
};

struct FloatLaneDequantizer : LaneDequantizer {
  static constexpr bool kPairs = false;
  ONEDNN_OPS_INLINE static Vec multiply(Vec x, Vec weights) { return x * weights; }
  ONEDNN_OPS_INLINE static Vec multiply_add(Vec acc, Vec x, Vec weights) {
    return acc + x * weights;
  }
};

// The even and the odd codes become float16 where they lie, which keeps subnormals fast.
template <bool Scaled>
class E4M3Floats : public FloatLaneDequantizer {
 public:
  static constexpr bool kScaled = Scaled, kReloads = true;
  static constexpr int kBits = 8, kVecs = 4, kStep = kLanes * kVecs;
  static constexpr float kDivisor = 256;  // the exponents' biases differ by 8

  static bool pack_a(const float* __restrict from, float* __restrict to) {
    for (int word = 0; word < kLanes; word += 4)
      for (int i = 0; i < 8; ++i)
        for (int odd = 0; odd < 2; ++odd)
          to[odd * kStep / 2 + 2 * word + i] = from[4 * ByBlock::of(word) + 2 * i + odd];
    return true;
  }

  ONEDNN_OPS_INLINE void split(Bytes codes, Bytes, Words (&parts)[2]) {
    codes = Bytes(permute<ByBlock>(Vec(codes)));
    const Bytes doubled = codes + codes;
    greatest_doubled_ = greatest_doubled_ > doubled ? greatest_doubled_ : doubled;
    keep_in_order(greatest_doubled_);
    constexpr uint16_t kSignAndMagnitude = 0xbf80;
    parts[0] = Words(low_bytes_shifted(codes) & kSignAndMagnitude);
    parts[1] = Words(Halves(SignedHalves(codes) >> 1) & kSignAndMagnitude);
  }

  ONEDNN_OPS_INLINE static Vec weights(const Words (&parts)[2], int i) {
    return load(reinterpret_cast<const Float16*>(parts) + i * kLanes);
  }

  ONEDNN_OPS_INLINE bool met_nan() const { return any(Words(greatest_doubled_ == 0xfe)); }

 private:
  // Where a step has two blocks, its middle quarters change places, and each lane stays in one.
  struct ByBlock {
    static constexpr int of(int word) {
      return Scaled && kLanes == 16 ? word / 4 % 2 * 8 + word / 8 * 4 + word % 4 : word;
    }
  };

  Bytes greatest_doubled_ = {};
};

// Each code becomes a signed byte, and then the top byte of an integer. a is made smaller to match.
template <bool Integers>
class NibbleFloats : public FloatLaneDequantizer {
 public:
  static constexpr bool kScaled = true, kHasPoints = Integers;
  static constexpr int kBits = 4, kVecs = 8, kStep = kLanes * kVecs;

  NibbleFloats() {
    for (int i = 0; i < 4 * kLanes; ++i) twice_e2m1_[i] = int8_t(2 * widen_e2m1(i));
  }

  static bool pack_a(const float* __restrict from, float* __restrict to) {
    constexpr float kDivisor = Integers ? 0x1p-24f : 0x1p-25f;
    int underflows = 0;
    for (int lane = 0; lane < kLanes; ++lane)
      for (int i = 0; i < kVecs; ++i) {
        const float x = from[lane * kVecs + i];
        to[i * kLanes + lane] = x * kDivisor;
        underflows |= (x != 0) & (__builtin_fabsf(x) < 0x1p-100f);
      }
    return !underflows;
  }

  ONEDNN_OPS_INLINE void split(Bytes codes, Bytes points, Words (&parts)[2]) const {
#pragma GCC unroll 2
    for (int high = 0; high < 2; ++high)
      parts[high] = Words(Integers ? nibbles(codes, high) - points
                                   : look_up_near(twice_e2m1_, nibbles(codes, high)));
  }

  ONEDNN_OPS_INLINE static Vec weights(const Words (&parts)[2], int i) {
    const Words bytes = parts[i % 2];
    if (i / 2 == 0) return to_floats(Ints(bytes << 24));
    if (i / 2 == 3) return to_floats(Ints(bytes & 0xff000000));
    const auto index = [=](uint32_t lane) { return (lane % 4 * 4 + i / 2) << 24 | 0x808080; };
    return to_floats(Ints(look_up_near(Bytes(bytes), Bytes(each_lane<Words>(index)))));
  }

 private:
  Bytes twice_e2m1_ = {};
};

template <int Bits, bool Scaled>
struct PairDequantizer : LaneDequantizer {
  static constexpr bool kPairs = true, kScaled = Scaled;
  static constexpr int kBits = Bits, kVecs = 16 / Bits, kStep = 2 * kLanes * kVecs;

  static bool pack_a(const float* __restrict from, float* __restrict to) {
    constexpr int kTogether = Bits == 4 ? 1 : 8;
    uint16_t* const halves = reinterpret_cast<uint16_t*>(to);
    for (int half = 0; half < 2 * kLanes; half += kTogether)
      for (int vector = 0; vector < kVecs; ++vector)
        for (int i = 0; i < kTogether; ++i)
          halves[vector * 2 * kLanes + half + i] =
              top_bits(from[half * kVecs + vector * kTogether + i]);
    BFloat16Pairs::Pairing check;
    for (int at = 0; at < kStep; at += 2 * kLanes) check(load(from + at), load(from + at + kLanes));
    return check.exact();
  }

  ONEDNN_OPS_INLINE static Vec multiply(Vec x, Words weights) {
    return multiply_add(Vec{}, x, weights);
  }
  ONEDNN_OPS_INLINE static Vec multiply_add(Vec acc, Vec x, Words weights) {
    return add_bfloat16_pairs(acc, Words(x), weights);
  }

 protected:
  static uint16_t top_bits(float value) { return bit_cast<uint32_t>(value) >> 16; }
};

// Two tables give the low and the high byte of each magnitude.
template <class Byte, bool Scaled>
class BytePairs : public PairDequantizer<8, Scaled> {
 public:
  BytePairs() {
    for (int i = 0; i < 8 * kLanes; ++i) {
      const uint16_t bits = this->top_bits(widen(bit_cast<Byte>(uint8_t(i))));
      low_[i / (4 * kLanes)][i % (4 * kLanes)] = bits;
      high_[i / (4 * kLanes)][i % (4 * kLanes)] = bits >> 8;
    }
    // The magnitude of -128 wraps to index 0. Zero itself is masked.
    if (kInteger) high_[0][0] = this->top_bits(128) >> 8;
  }

  ONEDNN_OPS_INLINE void split(Bytes codes, Bytes, Words (&parts)[2]) const {
    const Bytes index = kInteger ? magnitudes(codes) : codes;
    const Bytes high = look_up_bytes(high_, index) | (codes & 0x80);
    zip_bytes(look_up_bytes(low_, index), kInteger ? (codes == 0 ? Bytes{} : high) : high, parts);
  }

  ONEDNN_OPS_INLINE static Words weights(const Words (&parts)[2], int i) { return parts[i]; }

 private:
  static constexpr bool kInteger = std::is_integral_v<Byte>;
  Bytes low_[2] = {}, high_[2] = {};
};

class E2M1Pairs : public PairDequantizer<4, true> {
 public:
  E2M1Pairs() {
    for (int i = 0; i < 2 * kLanes; ++i) table_[i] = top_bits(widen_e2m1(i));
  }

  ONEDNN_OPS_INLINE static void split(Bytes codes, Bytes, Words (&parts)[2]) {
    parts[0] = Words(codes);
  }

  ONEDNN_OPS_INLINE Words weights(const Words (&parts)[2], int i) const {
    return look_up_halves(table_, Halves(parts[0]) >> 4 * i);
  }

 private:
  Halves table_ = {};
};

// The index is code - zero point, in five bits.
class UInt4Pairs : public PairDequantizer<4, true> {
 public:
  static constexpr bool kHasPoints = true;

  UInt4Pairs() {
    for (int i = 0; i < 2 * kLanes; ++i) table_[i] = top_bits(i < 16 ? i : i - 32);
  }

  ONEDNN_OPS_INLINE static void split(Bytes codes, Bytes points, Words (&parts)[2]) {
#pragma GCC unroll 2
    for (int high = 0; high < 2; ++high) parts[high] = Words(nibbles(codes, high) - points);
  }

  ONEDNN_OPS_INLINE Words weights(const Words (&parts)[2], int i) const {
    return look_up_halves(table_, Halves(parts[i % 2]) >> i / 2 * 8);
  }

 private:
  Halves table_ = {};
};

// Calls `body` with a null pointer to the lane dequantizer for a part of b that a dequantizer
// scales, if there is one.
template <class Body>
ONEDNN_OPS_INLINE void with_lane_dequantizer(const Gemm& p, const Part& b, Body body) {
  const int32_t type = b.matrix.type;
  const bool scaled = b.scaling.scale.values.data;
  const auto with_e4m3_floats = [&] {
    if (type == kFloat8E4M3 && scaled) body((E4M3Floats<true>*)nullptr);
    if (type == kFloat8E4M3 && !scaled) body((E4M3Floats<false>*)nullptr);
  };
  if constexpr (kLanes == 8) {
    if (type == kUInt4) body((NibbleFloats<true>*)nullptr);
    if (type == kFloat4E2M1) body((NibbleFloats<false>*)nullptr);
    with_e4m3_floats();
  } else if constexpr (kLanes == 16) {
    if (!bfloat16_pairs_pay() || !BFloat16Pairs::may_hold(p.a.type, p.a_scaling))
      return with_e4m3_floats();
    if (type == kUInt4) return body((UInt4Pairs*)nullptr);
    if (b.scaling.zero_point.values.data) return;
    if (type == kFloat4E2M1) body((E2M1Pairs*)nullptr);
    if (type == kFloat8E5M2) body((BytePairs<Float8E5M2, true>*)nullptr);
    if (type == kFloat8E4M3 && scaled) body((BytePairs<Float8E4M3, true>*)nullptr);
    if (type == kFloat8E4M3 && !scaled) body((BytePairs<Float8E4M3, false>*)nullptr);
    if (type == kInt8 && !scaled) body((BytePairs<int8_t, false>*)nullptr);
  }
}

}  // namespace onednn_ops::cpu
