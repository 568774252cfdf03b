// The operations for pairs of bfloat16, and for the dequantizers that keep elements in their lanes.
#pragma once
#include "cpu/simd/narrow.hpp"
#include "cpu/simd/processor.hpp"

namespace onednn_ops::cpu {

using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
using SignedHalves = int16_t __attribute__((vector_size(4 * kLanes)));

// add_bfloat16_pairs  adds both halves' products to each sum, and takes subnormals for zero
// look_up_halves      table[index % (2 * kLanes)] in each half
// look_up_bytes       table[index % (8 * kLanes)] in each byte
// zip_bytes           halves of `low` and `high`, from the first or second 8 of each 16 bytes
// zip_halves          words of `low` and `high`, in order

#if defined(ONEDNN_OPS_AVX512)

inline bool bfloat16_pairs_pay() { return processor_level() == kFastBFloat16Pairs; }

// The intrinsics of these two would need compiler flags, and so one more library.
ONEDNN_OPS_INLINE Vec add_bfloat16_pairs(Vec acc, Words a, Words b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(acc) : "v"(b), "vm"(a));
  return acc;
}
ONEDNN_OPS_INLINE Bytes look_up_bytes(const Bytes (&table)[2], Bytes index) {
  asm("vpermi2b %2, %1, %0" : "+v"(index) : "v"(table[0]), "v"(table[1]));
  return index;
}

ONEDNN_OPS_INLINE Words look_up_halves(Halves table, Halves index) {
  return Words(_mm512_permutexvar_epi16(__m512i(index), __m512i(table)));
}
ONEDNN_OPS_INLINE void zip_bytes(Bytes low, Bytes high, Words (&to)[2]) {
  to[0] = Words(_mm512_unpacklo_epi8(__m512i(low), __m512i(high)));
  to[1] = Words(_mm512_unpackhi_epi8(__m512i(low), __m512i(high)));
}
ONEDNN_OPS_INLINE void zip_halves(Halves low, Halves high, Words (&to)[2]) {
  const Words order = each_lane<Words>([](uint32_t i) { return i | (i + 2 * kLanes) << 16; });
  to[0] = Words(_mm512_permutex2var_epi16(__m512i(low), __m512i(order), __m512i(high)));
  to[1] = Words(
      _mm512_permutex2var_epi16(__m512i(low), __m512i(Halves(order) + kLanes), __m512i(high)));
}
ONEDNN_OPS_INLINE Bytes magnitudes(Bytes values) { return Bytes(_mm512_abs_epi8(__m512i(values))); }

#else

// The 16-lane code that is compiled for AVX2 takes the same paths, to be tested there.
inline bool bfloat16_pairs_pay() { return kLanes == 16; }

[[gnu::noinline]] inline Vec add_bfloat16_pairs(Vec acc, Words a, Words b) {
  return acc + Vec(a & 0xffff0000) * Vec(b & 0xffff0000) + Vec(a << 16) * Vec(b << 16);
}
[[gnu::noinline]] inline Bytes look_up_bytes(const Bytes (&table)[2], Bytes index) {
  for (int i = 0; i < 4 * kLanes; ++i)
    index[i] = table[index[i] / (4 * kLanes) % 2][index[i] % (4 * kLanes)];
  return index;
}
[[gnu::noinline]] inline Words look_up_halves(Halves table, Halves index) {
  for (int i = 0; i < 2 * kLanes; ++i) index[i] = table[index[i] % (2 * kLanes)];
  return Words(index);
}
[[gnu::noinline]] inline void zip_bytes(Bytes low, Bytes high, Words (&to)[2]) {
  Halves zipped[2] = {};
  for (int i = 0; i < 4 * kLanes; ++i)
    zipped[i / 8 % 2][i / 16 * 8 + i % 8] = low[i] | high[i] << 8;
  to[0] = Words(zipped[0]), to[1] = Words(zipped[1]);
}
[[gnu::noinline]] inline void zip_halves(Halves low, Halves high, Words (&to)[2]) {
  for (int i = 0; i < 2 * kLanes; ++i)
    to[i / kLanes][i % kLanes] = low[i] | uint32_t(high[i]) << 16;
}
[[gnu::noinline]] inline Bytes magnitudes(Bytes values) { return values < 128 ? values : -values; }

#endif

// look_up_few        table[index] in each lane, for a table of kLanes / 2 in memory
// look_up_near       in each byte, byte `index` of the same 16, or zero for an index of 128
// repeat_16_bytes    those bytes in every 16
// low_bytes_shifted  the low byte of each half, with its sign, times 128
// byte_pairs         in each half, the sum of both bytes' products: a's unsigned, and b's signed

#if defined(ONEDNN_OPS_AVX512)

ONEDNN_OPS_INLINE Vec look_up_few(const float* table, Words index) {
  return look_up(_mm512_castps256_ps512(_mm256_loadu_ps(table)), index);
}
ONEDNN_OPS_INLINE Bytes look_up_near(Bytes table, Bytes index) {
  return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(index)));
}
ONEDNN_OPS_INLINE Bytes repeat_16_bytes(const uint8_t* from) {
  return Bytes(_mm512_maskz_broadcast_i32x4(kAllLanes, _mm_loadu_si128((const __m128i*)from)));
}
ONEDNN_OPS_INLINE Halves low_bytes_shifted(Bytes bytes) {
  return Halves(_mm512_maddubs_epi16(_mm512_set1_epi16(128), __m512i(bytes)));
}
ONEDNN_OPS_INLINE Halves byte_pairs(Bytes a, Bytes b) {
  return Halves(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
}

#elif defined(ONEDNN_OPS_AVX2)

ONEDNN_OPS_INLINE Vec look_up_few(const float* table, Words index) {
  return _mm256_permutevar_ps(_mm256_broadcast_ps((const __m128*)table), __m256i(index));
}
ONEDNN_OPS_INLINE Bytes look_up_near(Bytes table, Bytes index) {
  return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(index)));
}
ONEDNN_OPS_INLINE Bytes repeat_16_bytes(const uint8_t* from) {
  return Bytes(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)from)));
}
ONEDNN_OPS_INLINE Halves low_bytes_shifted(Bytes bytes) {
  return Halves(_mm256_maddubs_epi16(_mm256_set1_epi16(128), __m256i(bytes)));
}
ONEDNN_OPS_INLINE Halves byte_pairs(Bytes a, Bytes b) {
  return Halves(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
}

#else

[[gnu::noinline]] inline Vec look_up_few(const float* table, Words index) {
  return each_lane<Vec>([&](int i) { return table[index[i]]; });
}
[[gnu::noinline]] inline Bytes look_up_near(Bytes table, Bytes index) {
  for (int i = 0; i < 4 * kLanes; ++i) index[i] = index[i] < 16 ? table[i / 16 * 16 + index[i]] : 0;
  return index;
}
[[gnu::noinline]] inline Bytes repeat_16_bytes(const uint8_t* from) {
  Bytes bytes = {};
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = from[i % 16];
  return bytes;
}
ONEDNN_OPS_INLINE Halves low_bytes_shifted(Bytes bytes) {
  return Halves(SignedHalves(Halves(bytes) << 8) >> 1);
}
[[gnu::noinline]] inline Halves byte_pairs(Bytes a, Bytes b) {
  const auto high = [](Halves pair) { return Halves(SignedHalves(pair) >> 8); };
  return (Halves(a) & 0xff) * high(Halves(b) << 8) + (Halves(a) >> 8) * high(Halves(b));
}

#endif

// A vector, which the compiler would otherwise read again for each use.
#if defined(ONEDNN_OPS_AVX512) || defined(ONEDNN_OPS_AVX2)
ONEDNN_OPS_INLINE Bytes load_once(const void* from) {
  Bytes bytes = Bytes(load_bits(from));
  asm("" : "+v"(bytes));
  return bytes;
}
#else
ONEDNN_OPS_INLINE Bytes load_once(const void* from) { return Bytes(load_bits(from)); }
#endif

// Stops the compiler from moving the computation of a value.
#if defined(ONEDNN_OPS_AVX2)
template <class Vector>
ONEDNN_OPS_INLINE void keep_in_order(Vector& value) {
  asm volatile("" : "+x"(value));
}
#else
template <class Vector>
ONEDNN_OPS_INLINE void keep_in_order(Vector&) {}
#endif

}  // namespace onednn_ops::cpu
