// Moves values between lanes, in orders that are known at compile time.
#pragma once
#include <utility>

#include "cpu/simd/simd.hpp"

namespace onednn_ops::cpu {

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
ONEDNN_OPS_INLINE void reduce_lanes(Vec (&v)[4], T* totals) {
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

}  // namespace onednn_ops::cpu
