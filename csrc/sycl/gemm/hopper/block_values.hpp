// A consumer warp's scales and zero points. Reading a vector-time type takes many branches and a
// long wait, so the warp loads four steps' worth ahead of time, and then keeps them in a table.
//
// A step is kLine of k. A warp has 16 of b's columns, and lane 4 g + t has two of them. Of each
// slice of 16 of k it has 2t, 2t + 1, 2t + 8 and 2t + 9. It reads those as four pairs, whose two
// elements are neighbours in memory and share their values.
#pragma once
#include "sycl/gemm/hopper/block_bits.hpp"
#include "sycl/gemm/hopper/dequantize.hpp"
#include "sycl/gemm/hopper/shapes.hpp"

namespace onednn_ops::gpu::hopper {

inline constexpr int kSlices = kLine / 16, kPairs = 4 * kSlices, kTableSteps = 4;

// Within the warp's 16.
template <bool DenseK>
ONEDNN_OPS_INLINE int column_of(int lane, int which) {
  return DenseK ? lane / 4 + 8 * which : lane / 4 * 2 + which;
}

// Along k, `InVector` of each two slices have values of their own.
template <bool DenseK, int InVector>
class BlockValues {
 public:
  static constexpr int kEach = 8, kStepBytes = 8 * kEach * sizeof(float);
  static constexpr int kRepeats = DenseK ? 2 / InVector : 1, kLoaded = kEach / kRepeats;
  static_assert(2 * kTableSteps * kStepBytes == kTableBytes);

  ONEDNN_OPS_INLINE BlockValues(const Blocks& blocks, const Gemm& p, int group, int warp_col,
                                uint32_t table)
      : loaded_{blocks}, table_(table) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int col = min<int>(warp_col + (DenseK ? column_of<true>(ptx::lane(), i) : 0), p.n - 1);
      starts_[i] = loaded_.start_of(group, col);
    }
  }

  // Lane 4 g + t loads for step t from k on.
  ONEDNN_OPS_INLINE void load(int k, int last_k) {
    const int lane = ptx::lane();
    const int first = k + lane % 4 * kLine + (DenseK ? 0 : lane / 8 * 2 + lane / 4 % 2 * 32);
    loaded_.load([&](int index, uint32_t& start, uint32_t& at) ONEDNN_OPS_INLINE_LAMBDA {
      const int i = index * kRepeats;
      start = starts_[i / 4];
      at = min(first + (DenseK ? i % 4 * 16 : i / 2 * 8 + i % 2), last_k);
    });
  }

  // Puts `entry(value)` in the table, for what was last loaded.
  template <class Entry>
  ONEDNN_OPS_INLINE void publish(float absent, Entry entry) const {
    float loaded[kLoaded], values[kEach];
    loaded_.widen_to(loaded, absent);
#pragma unroll
    for (int i = 0; i < kEach; ++i) values[i] = entry(loaded[i / kRepeats]);
    const int lane = ptx::lane();
    const uint32_t place = table_ + lane % 4 * kStepBytes + lane / 4 * sizeof(values);
    ptx::store_4(place, values);
    ptx::store_4(place + 16, values + 4);
  }

  // The entry for each of the lane's pairs.
  ONEDNN_OPS_INLINE void read(int step, int lane, float (&entries)[kPairs]) const {
    constexpr int kCount = DenseK ? kEach : kPairs;
    const uint32_t place = table_ + step * kStepBytes + (DenseK ? lane / 4 : lane % 4) * kCount * 4;
    float own[kCount];
#pragma unroll
    for (int i = 0; i < kCount; i += 4) ptx::load_4(place + 4 * i, own + i);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) entries[i] = own[DenseK ? i % 2 * 4 + i / 4 : i];
  }

 private:
  BlockBits<kLoaded> loaded_;
  const uint32_t table_;
  uint32_t starts_[2];
};

}  // namespace onednn_ops::gpu::hopper
