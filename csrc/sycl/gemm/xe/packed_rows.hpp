// How PackedKernel reads a on Xe2. xmx/packed.hpp describes the members.
#pragma once
#include "sycl/gemm/xe/blocks.hpp"
#include "sycl/gemm/xmx/packed.hpp"

namespace onednn_ops::gpu::xe {

// For decoding. It reads the rows of `a_rows` where they lie. Lane l has word l % 8 of a slice, in
// row 2i + l / 8.
template <class S>
class GatheredRows {
 public:
  using Fragment = Halves;
  struct Memory {};

  ONEDNN_OPS_INLINE GatheredRows(const Gemm& p, const Tile<int32_t>& tile, const Share<S>& own,
                                 Memory&)
      : rows_(tile.rows) {
    const auto first = reinterpret_cast<std::uintptr_t>(p.a.data) +
                       2 * (tile.group * p.a.group_stride + own.span.begin) + 4 * (own.lane & 7);
    const auto line = [&](int i) ONEDNN_OPS_INLINE_LAMBDA {
      const uint32_t row = row_of_a(p, tile.row + min(2 * i + (own.lane >> 3), tile.rows - 1));
      return first + uint64_t{row} * uint32_t(2 * p.a.row_stride);
    };
    lines_[0] = line(0);
    if (rows_ > 2) lines_[1] = line(1), lines_[2] = line(2), lines_[3] = line(3);
  }

  ONEDNN_OPS_INLINE static void stand_by(const Gemm&, const Tile<int32_t>&, const Share<S>&,
                                         Memory&) {}

  // Two slices are on their way at a time. More would spill on Xe3.
  ONEDNN_OPS_INLINE void begin_step() { slices_[0] = gather<0>(), slices_[1] = gather<1>(); }

  template <int Slice, int Band>
  ONEDNN_OPS_INLINE void read(Fragment (&to)[1]) const {
    to[0] = slices_[Slice % 2];
  }

  template <class Slice>
  ONEDNN_OPS_INLINE void end_slice(Slice) {
    if constexpr (Slice::value < 2) slices_[Slice::value] = gather<Slice::value + 2>();
  }

  ONEDNN_OPS_INLINE void end_step() {
    for (std::uintptr_t& line : lines_) line += 2 * S::kStep;
  }

  ONEDNN_OPS_INLINE void end() {}

 private:
  // Rows that are not read reach only accumulators that are never stored.
  template <int Slice>
  ONEDNN_OPS_INLINE Halves gather() const {
    Halves to = {};
#define ROWS(i, at, line, when)                                           \
  ".decl TO" #i " v_type=G type=d num_elts=16 alias=<%0, " #at ">\n" when \
  "lsc_load.ugm (M1, 16) TO" #i ":d32 flat[" line "+%6]:a64\n"
    ONEDNN_OPS_VISA(
        "{\n.decl MANY v_type=P num_elts=16\n"
        "lifetime.start %0\n"
        "cmp.gt (M1, 16) MANY %5(0,0)<0;1,0> 2:d\n"  //
        ROWS(0, 0, "%1", "") ROWS(1, 64, "%2", "(MANY) ") ROWS(2, 128, "%3", "(MANY) ")
            ROWS(3, 192, "%4", "(MANY) ") "}\n" : "=rw"(to) : "rw"(lines_[0]),
        "rw"(lines_[1]), "rw"(lines_[2]), "rw"(lines_[3]), "rw.u"(rows_),
        "P"(2 * kFragmentK * Slice));
#undef ROWS
    return to;
  }

  const int rows_;
  std::uintptr_t lines_[4] = {};
  Halves slices_[2];
};

// The sub-groups of a large tile share the prefetches, and a split barrier keeps them in step.
template <class S>
class BlockRows {
  static constexpr bool kSplits = S::kParts > 1;
  static constexpr int kStepsAhead = 2;

 public:
  using Fragment = Halves;
  struct Memory {};

  ONEDNN_OPS_INLINE BlockRows(const Gemm& p, const Tile<int32_t>& tile, const Share<S>& own,
                              Memory&) {
    const Surface a = surface_of(p.a, tile.group, true, p.k, tile.row + tile.rows);
    at_ = {a, own.span.begin, own.place.row};
    ahead_ = {a, int(own.span.begin + kStepsAhead * S::kStep + own.sub_group % 2 * 32),
              int(tile.row + own.sub_group / 2 * 16)};
  }

  ONEDNN_OPS_INLINE static void stand_by(const Gemm& p, const Tile<int32_t>& tile,
                                         const Share<S>& own, Memory& memory) {
    if constexpr (!kSplits) {
      BlockRows rows(p, tile, own, memory);
#pragma nounroll
      for (int k = 0; k < own.span.end; k += S::kStep) rows.begin_step(), rows.end_step();
    }
  }

  ONEDNN_OPS_INLINE void begin_step() {
    if constexpr (kSplits) ahead_.template prefetch<32>();
    if constexpr (!kSplits) isa::arrive();
    ahead_.prefetch();
    ahead_.move_right(S::kStep);
  }

  template <int Slice, int Band>
  ONEDNN_OPS_INLINE void read(Fragment (&to)[4]) const {
    at_.load<kFragmentK * Slice, 32 * Band>(to);
  }

  ONEDNN_OPS_INLINE void end_slice(int) {}

  ONEDNN_OPS_INLINE void end_step() {
    at_.move_right(S::kStep);
    if constexpr (!kSplits) isa::wait();
  }

  ONEDNN_OPS_INLINE void end() {}

 private:
  BlockCursor<16, 16, 32> at_;
  BlockCursor<16, 32, kSplits ? 32 : 16> ahead_;
};

}  // namespace onednn_ops::gpu::xe
