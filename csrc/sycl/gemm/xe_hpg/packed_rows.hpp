// How PackedKernel reads a on Xe-HPG. xmx/packed.hpp describes the members.
#pragma once
#include "sycl/gemm/xmx/packed.hpp"

namespace onednn_ops::gpu::xe_hpg {

using namespace xmx;

// Each lane brings one row to local memory, a step ahead, so `a_rows` costs nothing. All parts of a
// split k meet the same barriers.
template <class S>
class StagedRows {
  static_assert(S::kRows == S::kPartSubGroups * S::kLanes);
  typedef int Line __attribute__((ext_vector_type(8), may_alias, aligned(16)));
  static constexpr int kSliceWords = 8 * S::kRows, kStageWords = kSlicesOfStep * kSliceWords;
  static constexpr int kFragmentWords = 8 * kFragmentRows, kStepBytes = 2 * S::kStep;

 public:
  using Fragment = Pairs;
  struct alignas(64) Memory {
    uint32_t stages[S::kParts][2][kSlicesOfStep][S::kRows][8];
  };

  ONEDNN_OPS_INLINE StagedRows(const Gemm& p, const Tile<int32_t>& tile, const Share<S>& own,
                               Memory& memory)
      : stages_(memory.stages[own.part][0][0][0]),
        own_row_(own.sub_group * S::kLanes + own.lane),
        first_row_(own.place.row - tile.row),
        barriers_(own.most / S::kStep),
        // Rows that are not read reach only accumulators that are never stored.
        left_(own_row_ < tile.rows ? own.span.end - own.span.begin : 0) {
    const int64_t row = row_of_a(p, tile.row + min(own_row_, tile.rows - 1));
    from_ = detail::address_in({p.a.data, 0, 0, 0, kBFloat16},
                               offset_of(p.a, tile.group, row, own.span.begin));
    isa::barrier();  // the tile was passed through this memory
    stage_next();
  }

  ONEDNN_OPS_INLINE static void stand_by(const Gemm& p, const Tile<int32_t>& tile,
                                         const Share<S>& own, Memory& memory) {
    StagedRows(p, tile, own, memory).end();
  }

  ONEDNN_OPS_INLINE void begin_step() {
    if (S::kRowFragments > 1 && left_ > S::kStep)
      isa::prefetch(from_ + kStepBytes), isa::prefetch(from_ + kStepBytes * 3 / 2);
  }

  template <int Slice, int Band, int Count>
  ONEDNN_OPS_INLINE void read(Fragment (&to)[Count]) {
    if constexpr (Band == 0) fetch(Slice);
    const int at = turn_ + Slice * kSliceWords + Band * Count * kFragmentWords;
    if constexpr (Count == 1) {
      to[0] = isa::load_fragment<Pairs>(stages_ + at);
    } else {
      ONEDNN_OPS_EACH_FRAGMENT
      for (int i = 0; i < Count; i += 2)
        isa::load_local(stages_ + 8 * first_row_, at + i * kFragmentWords, kFragmentWords, to[i],
                        to[i + 1]);
    }
  }

  ONEDNN_OPS_INLINE void end_slice(int slice) {
    *reinterpret_cast<Line*>(stages_ + (kStageWords - turn_) + slice * kSliceWords + 8 * own_row_) =
        line_;
  }

  ONEDNN_OPS_INLINE void end_step() {
    from_ += kStepBytes, left_ -= S::kStep, turn_ = kStageWords - turn_, --barriers_;
    isa::barrier();
  }

  ONEDNN_OPS_INLINE void end() {
#pragma nounroll
    while (barriers_ >= 0) stage_next();
  }

 private:
  ONEDNN_OPS_INLINE void fetch(int slice) {
    if (left_ > 0) line_ = detail::words_at<8>(from_ + 2 * kFragmentK * slice);
  }

  ONEDNN_OPS_INLINE void stage_next() {
#pragma nounroll
    for (int slice = 0; slice < kSlicesOfStep; ++slice) fetch(slice), end_slice(slice);
    end_step();
  }

  uint32_t* const stages_;
  const int own_row_, first_row_;
  int barriers_, left_;     // that are still to come, less one; and of k, to be staged
  int turn_ = kStageWords;  // where the stage that is being multiplied begins
  const char* from_;
  Pairs line_ = {};
};

}  // namespace onednn_ops::gpu::xe_hpg
