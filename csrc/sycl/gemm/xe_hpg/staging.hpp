// An operand's way through local memory: a Stager lays a step out, and a Reader loads it for dpas.
#pragma once
#include <type_traits>

#include "sycl/gemm/xmx/intrinsics.hpp"

namespace onednn_ops::gpu::xe_hpg {

using namespace xmx;

inline constexpr int kVector = 8;  // elements in 16 bytes

// `Side` is the tile's rows or columns. A work-item stages chunks of two vectors, which make 8
// pairs along k: 16 of k in one line where k is dense, and otherwise 8 sides at two values of k.
template <class S, int Side, bool IsA, bool DenseK>
class Stager {
  // A chunk is either one of a fragment's 8 registers, or one lane's share of all of them.
  static constexpr bool kIsRegister = IsA == DenseK;
  static constexpr unsigned kFragments = Side / 8 * S::kSlices;

 public:
  // A step, as fragments of 8x8 pairs. Where the lanes write to different fragments, padding
  // spreads them over the banks.
  struct alignas(64) Stage {
    uint32_t fragments[Side / 8][S::kSlices][kIsRegister && !DenseK ? 72 : 64];
  };

  // If `twins` is not 0, the second half of each sub-group's sides lie so far beyond the first.
  ONEDNN_OPS_INLINE Stager(const Matrix& matrix, int64_t origin, int64_t side_stride,
                           int64_t k_stride, int sides, int twins, unsigned sub_group,
                           unsigned lane)
      : sub_group_(sub_group),
        lane_(lane),
        k_stride_(DenseK ? 1 : k_stride),
        first_(reinterpret_cast<std::uintptr_t>(matrix.data) + 2 * origin),
        last_side_(first_ + 2 * (twins + sides - 1) * (DenseK ? side_stride : 1)) {
    ONEDNN_OPS_EACH_FRAGMENT
    for (int i = 0; i < kEach; ++i) {
      constexpr unsigned kHalf = S::kSubCols / 2;
      const unsigned own = place(i).side;
      const int among = twins ? own / S::kSubCols * kHalf + own % kHalf : own;
      // Past the edge, the last side is read again, for accumulators that are never stored.
      const int64_t side = min(among, sides - (DenseK ? 1 : kVector)) + (own & kHalf ? twins : 0);
      from_[i] = static_cast<const uint16_t*>(matrix.data) + origin +
                 side * (DenseK ? side_stride : 1) + 2 * place(i).pair * k_stride_;
    }
  }

  // Reads the step that starts at `k` and is `k_size` deep. The rest is the next group's, or lies
  // outside the matrix, and becomes zero.
  ONEDNN_OPS_INLINE void read_short(int k, int k_size) {
    ONEDNN_OPS_EACH_FRAGMENT
    for (int i = 0; i < kEach; ++i) {
      const auto vector = [&](int ahead) ONEDNN_OPS_INLINE_LAMBDA {
        return int(2 * place(i).pair) + ahead < k_size
                   ? one_vector(from_[i] + (k + ahead) * k_stride_)
                   : Words{};
      };
      chunks_[i].lo = vector(0);
      chunks_[i].hi = vector(DenseK ? kVector : 1);
    }
  }

  // Whether all addresses as far as `k_size` have the same high half, which a cursor cannot change.
  ONEDNN_OPS_INLINE bool needs_no_carry(int k_size) const {
    return first_ >> 32 == (last_side_ + 2 * (k_size - 1) * k_stride_) >> 32;
  }

  // Puts the cursors a step before the first, since read_next moves them and then reads.
  ONEDNN_OPS_INLINE void rewind() {
    ONEDNN_OPS_EACH_FRAGMENT
    for (int i = 0; i < kEach; ++i) ONEDNN_OPS_EACH_FRAGMENT
    for (int line = 0; line < kLines; ++line) {
      const auto address = reinterpret_cast<std::uintptr_t>(from_[i] + line * k_stride_);
      cursors_[i][line] = isa::cursor(uint32_t(address) - step_bytes(), address >> 32);
    }
  }

  ONEDNN_OPS_INLINE void read_next() {
    ONEDNN_OPS_EACH_FRAGMENT
    for (int i = 0; i < kEach; ++i) {
      if constexpr (DenseK) {
        chunks_[i] = isa::load_next<Pairs>(cursors_[i][0], step_bytes());
      } else {
        chunks_[i].lo = isa::load_next<Words>(cursors_[i][0], step_bytes());
        chunks_[i].hi = isa::load_next<Words>(cursors_[i][1], step_bytes());
      }
    }
  }

  ONEDNN_OPS_INLINE void write(Stage& stage) const {
    ONEDNN_OPS_EACH_FRAGMENT
    for (int i = 0; i < kEach; ++i) {
      Pairs pairs;
      if constexpr (DenseK)
        pairs = chunks_[i];
      else
        pairs = isa::interleave(chunks_[i].lo, chunks_[i].hi);
      const Place at = place(i);
      uint32_t* to = stage.fragments[at.eight][at.slice];
      if constexpr (kIsRegister)
        *reinterpret_cast<TwoVectors*>(to + 8 * (DenseK ? at.side % 8 : at.pair % 8)) = pairs;
      else
        isa::store_local(to, pairs);
    }
  }

 private:
  typedef int TwoVectors __attribute__((ext_vector_type(8), may_alias, aligned(16)));
  struct Apart {
    Words lo, hi;
  };
  struct Place {
    unsigned side, pair, eight, slice;  // the last two name its fragment
  };
  static constexpr int kEach = ceil_div(kFragments, S::kSubGroups);
  static constexpr int kLines = DenseK ? 1 : 2;  // that a chunk comes from

  ONEDNN_OPS_INLINE static Words one_vector(const uint16_t* from) {
    return *reinterpret_cast<const __attribute__((opencl_global)) Words*>(
        reinterpret_cast<std::uintptr_t>(from));
  }
  ONEDNN_OPS_INLINE uint32_t step_bytes() const { return 2 * S::kStep * k_stride_; }

  // Where there are fewer fragments than sub-groups, several write the same values.
  ONEDNN_OPS_INLINE Place place(int i) const {
    const unsigned share = (sub_group_ + i * S::kSubGroups) % kFragments;
    if constexpr (kIsRegister) {
      // Neighbouring lanes read neighbouring memory.
      const unsigned id = 8 * share + lane_;
      const unsigned side = DenseK ? id / S::kSlices : id % (Side / 8) * 8;
      const unsigned pair = DenseK ? id % S::kSlices * 8 : id / (Side / 8);
      return {side, pair, side / 8, pair / 8};
    } else {
      const unsigned eight = share / S::kSlices, slice = share % S::kSlices;
      return {8 * eight + (DenseK ? lane_ : 0), 8 * slice + (DenseK ? 0 : lane_), eight, slice};
    }
  }

  const unsigned sub_group_, lane_;
  const int64_t k_stride_;
  const std::uintptr_t first_, last_side_;  // addresses at the first k, the same in the work-group
  const uint16_t* from_[kEach];
  Cursor cursors_[kEach][kLines];
  std::conditional_t<DenseK, Pairs, Apart> chunks_[kEach];
};

// A sub-group's place in a stage, from which it loads `Count` neighbouring fragments of one slice.
template <class Stage, int Count>
class Reader {
 public:
  ONEDNN_OPS_INLINE Reader(const Stage& stage, unsigned side) {
    ONEDNN_OPS_EACH_FRAGMENT
    for (int i = 0; i < Count; i += 2)
      cursors_[i / 2] = isa::local_cursor(stage.fragments[side / 8 + i][0], kApart);
  }

  ONEDNN_OPS_INLINE void load(Pairs (&to)[Count]) const {
    ONEDNN_OPS_EACH_FRAGMENT
    for (int i = 0; i < Count; ++i)
      to[i] = i % 2 ? isa::load_local<1>(cursors_[i / 2]) : isa::load_local<0>(cursors_[i / 2]);
  }

  ONEDNN_OPS_INLINE void move(int fragments, int slices, int words) {
    ONEDNN_OPS_EACH_FRAGMENT
    for (auto& cursor : cursors_)
      isa::move(cursor, fragments * kApart + slices * kFragment + words);
  }

 private:
  static constexpr int kFragment = sizeof(Stage::fragments[0][0]) / 4;
  static constexpr int kApart = sizeof(Stage::fragments[0]) / 4;
  isa::LocalCursor cursors_[ceil_div(Count, 2)];
};

}  // namespace onednn_ops::gpu::xe_hpg
