// Expands a vector of dense 8-bit or 4-bit elements to kVecs vectors of bfloat16 pairs, exactly and
// by table. A lane's elements are neighbours, so their block's scale can be applied to their sum.
#pragma once
#include "cpu/pair_simd.hpp"
#include "cpu/part.hpp"

namespace onednn_ops::cpu {

template <int Bits, bool Scaled>
struct PairDecoder {
  static constexpr bool kScaled = Scaled;
  static constexpr int kBits = Bits, kVecs = 16 / Bits, kStep = 2 * kLanes * kVecs;

  // Copies the top halves of a step's floats, in the order in which its elements are decoded.
  static void put_in_order(const float* __restrict from, uint16_t* __restrict to) {
    constexpr int kTogether = Bits == 4 ? 1 : 8;
    for (int half = 0; half < 2 * kLanes; half += kTogether)
      for (int vector = 0; vector < kVecs; ++vector)
        for (int i = 0; i < kTogether; ++i)
          to[vector * 2 * kLanes + half + i] =
              top_bits(from[half * kVecs + vector * kTogether + i]);
  }

 protected:
  static uint16_t top_bits(float value) { return bit_cast<uint32_t>(value) >> 16; }
};

// Two tables give the low and the high byte of each magnitude.
template <class Byte, bool Scaled>
class BytePairs : public PairDecoder<8, Scaled> {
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

  ONEDNN_OPS_INLINE void operator()(Bytes codes, Bytes, Words (&to)[2]) const {
    const Bytes index = kInteger ? magnitudes(codes) : codes;
    const Bytes high = look_up_bytes(high_, index) | (codes & 0x80);
    zip_bytes(look_up_bytes(low_, index), kInteger ? (codes == 0 ? Bytes{} : high) : high, to);
  }

 private:
  static constexpr bool kInteger = std::is_integral_v<Byte>;
  Bytes low_[2] = {}, high_[2] = {};
};

class E2M1Pairs : public PairDecoder<4, true> {
 public:
  E2M1Pairs() {
    for (int i = 0; i < 2 * kLanes; ++i) table_[i] = top_bits(widen_e2m1(i));
  }

  ONEDNN_OPS_INLINE void operator()(Bytes codes, Bytes, Words (&to)[4]) const {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) to[i] = look_up_halves(table_, Halves(codes) >> 4 * i);
  }

 private:
  Halves table_ = {};
};

// The index is code - zero point, in five bits.
class UInt4Pairs : public PairDecoder<4, true> {
 public:
  UInt4Pairs() {
    for (int i = 0; i < 2 * kLanes; ++i) table_[i] = top_bits(i < 16 ? i : i - 32);
  }

  // Repeats each zero point in the four bytes of its float, and up to a vector more. False if one
  // is too large or too small.
  static bool prepare_points(float* points, int count) {
    Words all = {};
    for (int i = 0; i < count; i += kLanes) {
      const Ints index = each_lane<Ints>([](int lane) { return lane; }) + i;
      const Words point = Words(to_integers(index < count ? load(points + i) : Vec{}));
      all |= point;
      store(points + i, Vec(point * 0x01010101));
    }
    return !any(all >> 4);
  }

  ONEDNN_OPS_INLINE void operator()(Bytes codes, Bytes points, Words (&to)[4]) const {
#pragma GCC unroll 2
    for (int i = 0; i < 2; ++i) {
      const Halves index = Halves((Bytes(Halves(codes) >> 4 * i) & 15) - points);
      to[i] = look_up_halves(table_, index);
      to[i + 2] = look_up_halves(table_, index >> 8);
    }
  }

 private:
  Halves table_ = {};
};

// Calls `body` with a null pointer to the pair decoder for a part that a decoder scales, if there
// is one.
template <class Body>
ONEDNN_OPS_INLINE void with_pair_decoder(const Part& part, Body body) {
  const int32_t type = part.matrix.type;
  const bool scaled = part.scaling.scale.values.data;
  if (type == kUInt4) return body((UInt4Pairs*)nullptr);
  if (part.scaling.zero_point.values.data) return;
  if (type == kFloat4E2M1) body((E2M1Pairs*)nullptr);
  if (type == kFloat8E5M2) body((BytePairs<Float8E5M2, true>*)nullptr);
  if (type == kFloat8E4M3 && scaled) body((BytePairs<Float8E4M3, true>*)nullptr);
  if (type == kFloat8E4M3 && !scaled) body((BytePairs<Float8E4M3, false>*)nullptr);
  if (type == kInt8 && !scaled) body((BytePairs<int8_t, false>*)nullptr);
}

}  // namespace onednn_ops::cpu
