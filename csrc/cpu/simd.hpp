// The vector type and the few operations that differ between instruction sets.
// The build sets ONEDNN_OPS_LANES, and ONEDNN_OPS_ISA to the variant's name.
#pragma once
#include <cstring>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "common/formats.hpp"

namespace onednn_ops::cpu {

inline constexpr int kLanes = ONEDNN_OPS_LANES;
// The 16-lane code keeps AVX-512's blocking when it is compiled for AVX2, to be tested there.
inline constexpr int kRegisters = kLanes == 16 ? 32 : 16;
inline constexpr int kCacheLine = 64;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

ONEDNN_OPS_INLINE Vec to_floats(Ints value) { return __builtin_convertvector(value, Vec); }
ONEDNN_OPS_INLINE Ints to_integers(Vec value) { return __builtin_convertvector(value, Ints); }

ONEDNN_OPS_INLINE bool any(Words words) {
  uint32_t all = 0;
  for (int i = 0; i < kLanes; ++i) all |= words[i];
  return all;
}

template <class Vector, class Value, int... I>
ONEDNN_OPS_INLINE Vector each_lane(Value value, std::integer_sequence<int, I...>) {
  return Vector{value(I)...};
}

// The vector whose lane i is value(i).
template <class Vector, class Value>
ONEDNN_OPS_INLINE Vector each_lane(Value value) {
  return each_lane<Vector>(value, std::make_integer_sequence<int, kLanes>{});
}

ONEDNN_OPS_INLINE Vec load_bits(const void* from) {
  Vec value;
  std::memcpy(&value, from, sizeof(value));
  return value;
}

ONEDNN_OPS_INLINE void store(float* to, Vec value) { std::memcpy(to, &value, sizeof(value)); }

ONEDNN_OPS_INLINE Vec load(const float* from) { return load_bits(from); }

#if defined(__AVX512F__) && ONEDNN_OPS_LANES == 16

// The unmasked intrinsics give the same code, but g++ 12 warns about their own headers.
inline constexpr __mmask16 kAllLanes = 0xffff;

ONEDNN_OPS_INLINE Vec load(const BFloat16* from) {
  return Vec(Words(_mm512_maskz_cvtepu16_epi32(kAllLanes, _mm256_loadu_si256((const __m256i*)from)))
             << 16);
}
ONEDNN_OPS_INLINE Vec load(const Float16* from) {
  return _mm512_maskz_cvtph_ps(kAllLanes, _mm256_loadu_si256((const __m256i*)from));
}

#elif defined(__AVX2__) && ONEDNN_OPS_LANES == 8

ONEDNN_OPS_INLINE Vec load(const BFloat16* from) {
  return Vec(Words(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from))) << 16);
}
ONEDNN_OPS_INLINE Vec load(const Float16* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from));
}

#else

template <class T>
ONEDNN_OPS_INLINE Vec load(const T* from) {
  float values[kLanes];
  ONEDNN_OPS_EACH_LANE
  for (int i = 0; i < kLanes; ++i) values[i] = widen(from[i]);
  return load_bits(values);
}

#endif

// Lanes from `count` on are zero, and their memory is not touched.
template <class T>
ONEDNN_OPS_INLINE Vec load(const T* from, int count) {
  if (count >= kLanes) return load(from);
  T elements[kLanes] = {};
  for (int i = 0; i < count; ++i) elements[i] = from[i];
  return load(elements);
}

// Lane i of the result is lane Source::of(i) of a followed by b.
template <class Source, int... I>
ONEDNN_OPS_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source::of(I)...);
#else
  return __builtin_shuffle(a, b, Words{Source::of(I)...});
#endif
}

template <class Source>
ONEDNN_OPS_INLINE Vec permute(Vec a) {
  return shuffle<Source>(a, a, std::make_integer_sequence<int, kLanes>{});
}

// Takes the even (Odd = 0) or odd blocks of `Size` lanes from a and b in turn.
template <int Size, int Odd>
struct Alternate {
  static constexpr int of(int i) {
    return i / Size % 2 * kLanes + i / (2 * Size) * 2 * Size + Odd * Size + i % Size;
  }
};

// Interleaves the low or high half of every 4 lanes, which x86 does in one instruction.
template <int High>
struct Zip {
  static constexpr int of(int i) { return i % 2 * kLanes + i / 4 * 4 + High * 2 + i % 4 / 2; }
};

template <class First, class Second>
ONEDNN_OPS_INLINE void mix(Vec& a, Vec& b) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
  const Vec first = shuffle<First>(a, b, lanes);
  b = shuffle<Second>(a, b, lanes);
  a = first;
}

template <int Size>
ONEDNN_OPS_INLINE void swap_blocks(Vec& a, Vec& b) {
  mix<Alternate<Size, 0>, Alternate<Size, 1>>(a, b);
}

// Transposes every 4x4 square of four vectors.
ONEDNN_OPS_INLINE void transpose_quads(Vec* v) {
  mix<Zip<0>, Zip<1>>(v[0], v[1]);
  mix<Zip<0>, Zip<1>>(v[2], v[3]);
  swap_blocks<2>(v[0], v[2]);
  swap_blocks<2>(v[1], v[3]);
  std::swap(v[1], v[2]);
}

template <int Size = 4>
ONEDNN_OPS_INLINE void transpose(Vec (&v)[kLanes]) {
  if constexpr (Size == 4) {
#pragma GCC unroll 4
    for (int i = 0; i < kLanes; i += 4) transpose_quads(v + i);
  }
  if constexpr (Size < kLanes) {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i)
      if (i / Size % 2 == 0) swap_blocks<Size>(v[i], v[i + Size]);
    transpose<2 * Size>(v);
  }
}

// Adds the sum of v[i]'s lanes, which hold the bits of a T, to totals[i].
template <class T>
ONEDNN_OPS_INLINE void add_lane_sums(Vec (&v)[4], T* totals) {
  typedef T Lanes __attribute__((vector_size(sizeof(Vec))));
  typedef T Quad __attribute__((vector_size(16)));
  transpose_quads(v);
  const Lanes sums = (Lanes(v[0]) + Lanes(v[1])) + (Lanes(v[2]) + Lanes(v[3]));
  Quad quads[kLanes / 4], total;
  std::memcpy(quads, &sums, sizeof(quads));
  std::memcpy(&total, totals, sizeof(total));
  for (const Quad& quad : quads) total += quad;
  std::memcpy(totals, &total, sizeof(total));
}

// Calls `body` with `count`, which is in [1, Most], as a compile-time constant.
template <int Most, class Body>
ONEDNN_OPS_INLINE void with_constant(int count, Body body) {
  if constexpr (Most > 1)
    if (count < Most) return with_constant<Most - 1>(count, body);
  body(std::integral_constant<int, Most>{});
}

}  // namespace onednn_ops::cpu
