// Measures and encodes a work-item's vector, and merges a team's ranges.
#pragma once
#include "common/access.hpp"
#include "sycl/local_memory.hpp"
#include "sycl/ops/quantize/shapes.hpp"

namespace onednn_ops::gpu {

using VectorValues = float[QuantizeShape::kVector];

// A vector as words, which the compiler loads four at a time whatever their elements are.
template <class T>
struct VectorWords : Vector<uint32_t, QuantizeShape::kVector * sizeof(T) / 4> {
  ONEDNN_OPS_INLINE void widen_to(VectorValues& values) const {
#pragma unroll
    for (int i = 0; i < QuantizeShape::kVector; ++i) {
      if constexpr (sizeof(T) == 4)
        values[i] = bit_cast<float>(this->elements[i]);
      else
        values[i] = widen(T{uint16_t(this->elements[i / 2] >> i % 2 * 16)});
    }
  }
};

// Of all values, only the two extremes can widen a range. As signed integers the greatest is the
// highest, and as unsigned ones the lowest, which costs less than taking each value's magnitude.
ONEDNN_OPS_INLINE void measure_vector(const Quantize& p, const VectorValues& values, Range& range) {
  int32_t highest = 0;
  uint32_t lowest = 0;
#pragma unroll
  for (const float value : values) {
    highest = max(highest, bit_cast<int32_t>(value));
    lowest = max(lowest, bit_cast<uint32_t>(value));
  }
  const auto with_extremes = [&](auto recipe) ONEDNN_OPS_INLINE_LAMBDA {
    Range wider = range;
    recipe.include(wider, bit_cast<float>(highest));
    recipe.include(wider, bit_cast<float>(lowest));
    return wider;
  };
  const Range wider = is_affine(p) ? with_extremes(Int4Recipe{}) : with_extremes(SymmetricRecipe{});
  if (p.format != kFormatNone || wider.finite()) {
    range = wider;
    return;
  }
#pragma unroll
  for (const float value : values) TensorScaleRecipe::include(range, value);
}

template <int Bits, class Encoder>
ONEDNN_OPS_INLINE auto encode_vector(const Encoder& encode, const VectorValues& values) {
  Vector<uint32_t, QuantizeShape::kVector * Bits / 32> words;
  constexpr int kPerHalf = 16 / Bits;
#pragma unroll
  for (int word = 0; word < QuantizeShape::kVector * Bits / 32; ++word) {
    // What a code holds above its 16 bits is dropped once for each half of the word.
    uint32_t halves[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kPerHalf; ++i)
      halves[i / kPerHalf] += encode(values[word * 2 * kPerHalf + i]) << i % kPerHalf * Bits;
    words.elements[word] = (halves[0] & 0xffff) | halves[1] << 16;
  }
  return words;
}

// Gives every work-item its team's ranges. The whole work-group must call it.
template <int N>
ONEDNN_OPS_INLINE void merge_in_teams(sycl::nd_item<1> item, int team, Range (&ranges)[N]) {
  const sycl::sub_group lanes = item.get_sub_group();
  const int width = lanes.get_max_local_range()[0];
#pragma nounroll
  for (int step = 1; step < min(team, width); step *= 2)
#pragma unroll
    for (Range& range : ranges)
      range.merge({sycl::permute_group_by_xor(lanes, range.above, step),
                   sycl::permute_group_by_xor(lanes, range.below, step)});
  if (team <= width) return;

  auto& shared = local_memory<int32_t[N][2][QuantizeShape::kWorkItems]>(item);
  const int id = item.get_local_id(0), first = id & -team;
#pragma unroll
  for (int i = 0; i < N; ++i)
    shared[i][0][id] = ranges[i].above, shared[i][1][id] = ranges[i].below;
  sycl::group_barrier(item.get_group());
#pragma nounroll
  for (int other = first; other < first + team; other += width)
#pragma unroll
    for (int i = 0; i < N; ++i) ranges[i].merge({shared[i][0][other], shared[i][1][other]});
  sycl::group_barrier(item.get_group());
}

// Most indices are below their divisor, and then cost no division.
ONEDNN_OPS_INLINE Division<int64_t> split_index(int64_t index, int64_t size) {
  return index < size ? Division<int64_t>{0, index} : divide(index, size);
}

}  // namespace onednn_ops::gpu
