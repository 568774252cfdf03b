// How PackedKernel reads a on Xe-HPG. xmx/packed.hpp describes the members.
#pragma once
#include "sycl/gemm/xmx/packed.hpp"

namespace onednn_ops::gpu::xe_hpg {

using namespace xmx;

// Each lane brings one row, or its share of one, to local memory a step ahead. So `a_rows` costs
// nothing. All parts of a split k meet the same barriers.
template <class S>
class StagedRows {
  static constexpr int kLanesOfRow = S::kPartSubGroups * S::kLanes / S::kRows;
  static constexpr int kOwnSlices = kSlicesOfStep / kLanesOfRow, kSliceBytes = 2 * kFragmentK;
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
        first_row_(own.place.row - tile.row),
        barriers_(own.most / S::kStep) {
    const unsigned id = own.sub_group * S::kLanes + own.lane;
    const int own_row = id % S::kRows, first = kLanesOfRow > 1 ? id / S::kRows * kOwnSlices : 0;
    own_word_ = first * kSliceWords + 8 * own_row;
    // Rows that are not read reach only accumulators that are never stored.
    left_ = own_row < tile.rows ? own.span.end - own.span.begin : 0;
    const int64_t row = row_of_a(p, tile.row + min(own_row, tile.rows - 1));
    from_ =
        detail::address_in({p.a.data, 0, 0, 0, kBFloat16},
                           offset_of(p.a, tile.group, row, own.span.begin + first * kFragmentK));
    isa::barrier();  // the tile was passed through this memory
    stage_next();
  }

  ONEDNN_OPS_INLINE static void stand_by(const Gemm& p, const Tile<int32_t>& tile,
                                         const Share<S>& own, Memory& memory) {
    StagedRows(p, tile, own, memory).end();
  }

  ONEDNN_OPS_INLINE void begin_step() {
    if (S::kRowFragments > 1 && left_ > S::kStep) {
      isa::prefetch(from_ + kStepBytes);
      if (kLanesOfRow == 1) isa::prefetch(from_ + kStepBytes * 3 / 2);
    }
  }

  template <int Slice, int Band, int Count>
  ONEDNN_OPS_INLINE void read(Fragment (&to)[Count]) {
    if constexpr (Band == 0 && Slice % kLanesOfRow == 0) fetch(Slice / kLanesOfRow);
    constexpr int kAt = Slice * kSliceWords + Band * Count * kFragmentWords;
    if constexpr (Count == 1) {
      to[0] = isa::load_fragment<Pairs>(stages_ + turn_ + kAt);
    } else {
      each<Count / 2>([&](auto i) ONEDNN_OPS_INLINE_LAMBDA {
        isa::load_local(stages_ + 8 * first_row_ + turn_,
                        std::integral_constant<int, kAt + 2 * i * kFragmentWords>{}, kFragmentWords,
                        to[2 * i], to[2 * i + 1]);
      });
    }
  }

  ONEDNN_OPS_INLINE void end_slice(int slice) {
    if ((slice + 1) % kLanesOfRow == 0) store(slice / kLanesOfRow);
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
    line_ = isa::load_if(left_, from_ + kSliceBytes * slice);
  }

  ONEDNN_OPS_INLINE void store(int slice) {
    *reinterpret_cast<Line*>(stages_ + (kStageWords - turn_) + slice * kSliceWords + own_word_) =
        line_;
  }

  ONEDNN_OPS_INLINE void stage_next() {
#pragma nounroll
    for (int slice = 0; slice < kOwnSlices; ++slice) fetch(slice), store(slice);
    end_step();
  }

  uint32_t* const stages_;
  const int first_row_;
  int own_word_;            // where its share of a stage begins
  int barriers_, left_;     // that are still to come, less one; and of k, to be staged
  int turn_ = kStageWords;  // where the stage that is being multiplied begins
  const char* from_;
  Pairs line_;
};

}  // namespace onednn_ops::gpu::xe_hpg
