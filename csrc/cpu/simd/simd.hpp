// The vector type and the few operations that differ between instruction sets.
// The build sets ONEDNN_OPS_LANES, and ONEDNN_OPS_ISA to the variant's name.
#pragma once
#include <cstring>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "common/formats.hpp"

// These select the intrinsics. With neither defined, each operation uses its portable version.
#if defined(__AVX512F__) && ONEDNN_OPS_LANES == 16
#define ONEDNN_OPS_AVX512
#elif defined(__AVX2__) && ONEDNN_OPS_LANES == 8
#define ONEDNN_OPS_AVX2
#endif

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

ONEDNN_OPS_INLINE Words broadcast_bits(const void* from) {
  uint32_t bits;
  std::memcpy(&bits, from, sizeof(bits));
  return Words{} + bits;
}

ONEDNN_OPS_INLINE void store(float* to, Vec value) { std::memcpy(to, &value, sizeof(value)); }

ONEDNN_OPS_INLINE Vec load(const float* from) { return load_bits(from); }

#if defined(ONEDNN_OPS_AVX512)

// The unmasked intrinsics give the same code, but g++ 12 warns about their own headers.
inline constexpr __mmask16 kAllLanes = 0xffff;

ONEDNN_OPS_INLINE Vec load(const BFloat16* from) {
  return Vec(Words(_mm512_maskz_cvtepu16_epi32(kAllLanes, _mm256_loadu_si256((const __m256i*)from)))
             << 16);
}
ONEDNN_OPS_INLINE Vec load(const Float16* from) {
  return _mm512_maskz_cvtph_ps(kAllLanes, _mm256_loadu_si256((const __m256i*)from));
}

#elif defined(ONEDNN_OPS_AVX2)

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

// Calls `body` with `count`, which is in [1, Most], as a compile-time constant.
template <int Max, class Body>
ONEDNN_OPS_INLINE void with_constant(int count, Body body) {
  if constexpr (Max > 1)
    if (count < Max) return with_constant<Max - 1>(count, body);
  body(std::integral_constant<int, Max>{});
}

}  // namespace onednn_ops::cpu
