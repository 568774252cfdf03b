// The operations on 8-bit and 16-bit lanes that differ between instruction sets.
#pragma once
#include "common/small_formats.hpp"
#include "cpu/simd/simd.hpp"

namespace onednn_ops::cpu {

using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));

// load_integers   kLanes bytes, each in a lane
// load_halves     2 * kLanes bytes, each with its sign extended to 16 bits
// widen_halves    those 16 bits as float16
// look_up         table[index % kLanes] in each lane
// int16_pairs     in each lane, the sum of both halves' products; it does not saturate

#if defined(ONEDNN_OPS_AVX512)

ONEDNN_OPS_INLINE Ints load_integers(const int8_t* from) {
  return Ints(_mm512_maskz_cvtepi8_epi32(kAllLanes, _mm_loadu_si128((const __m128i*)from)));
}
ONEDNN_OPS_INLINE Ints load_integers(const uint8_t* from) {
  return Ints(_mm512_maskz_cvtepu8_epi32(kAllLanes, _mm_loadu_si128((const __m128i*)from)));
}
ONEDNN_OPS_INLINE Halves load_halves(const uint8_t* from) {
  return Halves(_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i*)from)));
}
ONEDNN_OPS_INLINE void widen_halves(Halves halves, Vec (&to)[2]) {
  to[0] =
      _mm512_maskz_cvtph_ps(kAllLanes, _mm512_maskz_extracti32x8_epi32(0xff, __m512i(halves), 0));
  to[1] =
      _mm512_maskz_cvtph_ps(kAllLanes, _mm512_maskz_extracti32x8_epi32(0xff, __m512i(halves), 1));
}
ONEDNN_OPS_INLINE Vec look_up(Vec table, Words index) {
  return _mm512_maskz_permutexvar_ps(kAllLanes, __m512i(index), table);
}
ONEDNN_OPS_INLINE Words int16_pairs(Words a, Words b) {
  return Words(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}

#elif defined(ONEDNN_OPS_AVX2)

ONEDNN_OPS_INLINE Ints load_integers(const int8_t* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)));
}
ONEDNN_OPS_INLINE Ints load_integers(const uint8_t* from) {
  return Ints(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from)));
}
ONEDNN_OPS_INLINE Halves load_halves(const uint8_t* from) {
  return Halves(_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)from)));
}
ONEDNN_OPS_INLINE void widen_halves(Halves halves, Vec (&to)[2]) {
  to[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(halves)));
  to[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(halves), 1));
}
ONEDNN_OPS_INLINE Vec look_up(Vec table, Words index) {
  return _mm256_permutevar8x32_ps(table, __m256i(index));
}
ONEDNN_OPS_INLINE Words int16_pairs(Words a, Words b) {
  return Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

#else

template <class Byte>
ONEDNN_OPS_INLINE Ints load_integers(const Byte* from) {
  int32_t values[kLanes];
  ONEDNN_OPS_EACH_LANE
  for (int i = 0; i < kLanes; ++i) values[i] = from[i];
  return Ints(load_bits(values));
}
ONEDNN_OPS_INLINE Halves load_halves(const uint8_t* from) {
  int16_t values[2 * kLanes];
  ONEDNN_OPS_EACH_LANE
  for (int i = 0; i < 2 * kLanes; ++i) values[i] = int8_t(from[i]);
  return Halves(load_bits(values));
}
[[gnu::noinline]] inline void widen_halves(Halves halves, Vec (&to)[2]) {
  Float16 values[2 * kLanes];
  std::memcpy(values, &halves, sizeof(values));
  to[0] = load(values), to[1] = load(values + kLanes);
}
[[gnu::noinline]] inline Vec look_up(Vec table, Words index) {
  return each_lane<Vec>([&](int i) { return table[index[i] % kLanes]; });
}
ONEDNN_OPS_INLINE Words int16_pairs(Words a, Words b) {
  const auto low = [](Words pair) { return Words(Ints(pair << 16) >> 16); };
  const auto high = [](Words pair) { return Words(Ints(pair) >> 16); };
  return low(a) * low(b) + high(a) * high(b);
}

#endif

}  // namespace onednn_ops::cpu
