// The GEMM of 16-bit rows by weights that are dense along k: packed ones, and for decoding floats.
//
// A transposed block load gives each lane its own column's codes, which it dequantizes and hands to
// dpas. Nothing passes through local memory but the sums of a split k. Each format has its own
// loop. The decode shape gathers its rows, so it reads those of `a_rows` where they lie.
#pragma once
#include "sycl/gemm/common/schedule.hpp"
#include "sycl/gemm/xe/dequantize.hpp"
#include "sycl/gemm/xe/epilogue.hpp"
#include "sycl/local_memory.hpp"

namespace onednn_ops::gpu::xe {

struct PackedParams : Params {
  int32_t format;  // its place in Formats
};

template <class S, int32_t Type>
struct PackedKernel {
  static_assert(S::kLanes == 16 && S::kColFragments == 2 && S::kStep == kPackedStep);
  static constexpr int kRowFragments = S::kRowFragments;
  static constexpr bool kGathers = kRowFragments == 1, kSplits = S::kParts > 1;
  static constexpr int kLineWords = 16, kLinesAhead = 3, kStepsAheadOfA = 2;
  using AllAccumulators = Accumulators[kRowFragments][2];

  PackedParams params;

  auto get(sycl::ext::oneapi::experimental::properties_tag) const { return isa::properties<S>(); }

  void operator()(sycl::nd_item<1> item) const {
    Tile<int32_t> tile;
    if (!find_fused_tile<S>(params, item, tile)) return;
    const unsigned sub_group = item.get_sub_group().get_group_linear_id();
    const int lane = item.get_sub_group().get_local_linear_id();
    const Place<S> place(params.p, params.paired, tile, kSplits ? 0 : sub_group);
    // A part is whole cache lines of 4-bit weights.
    const int share = ceil_div(unsigned(tile.k_size), 2 * S::kStep * S::kParts) * 2 * S::kStep;
    const int first = kSplits ? sub_group * share : 0, end = min(first + share, tile.k_size);
    if (!kSplits && !place.inside) {
      for (RowsAhead ahead(params.p, tile, sub_group, 0); ahead.k < end; isa::wait())
        ahead.advance();
      return;
    }
    AllAccumulators acc;
    clear(acc);
    if (first < end)
      Formats::find([&](int format, auto known) ONEDNN_OPS_INLINE_LAMBDA {
        if (format != params.format) return false;
        if constexpr (kGathers || decltype(known)::kBits < 16)
          multiply<decltype(known)>(tile, place, sub_group, lane, {first, end}, acc);
        return true;
      });
    if constexpr (kSplits) add_parts(item, sub_group, lane, acc);
    if (!kSplits || sub_group == 0) Epilogue<S, Type, true>(params, tile, place, acc).finish(lane);
  }

  // The rows of a decode tile. Lane l has word l % 8 of a slice, in row 2i + l / 8.
  class GatheredRows {
   public:
    ONEDNN_OPS_INLINE GatheredRows(const Gemm& p, const Tile<int32_t>& tile, int lane, int k)
        : rows_(tile.rows) {
      const auto first = reinterpret_cast<std::uintptr_t>(p.a.data) +
                         2 * (tile.group * p.a.group_stride + k) + 4 * (lane & 7);
      const auto line = [&](int i) ONEDNN_OPS_INLINE_LAMBDA {
        const uint32_t row = row_of_a(p, tile.row + min(2 * i + (lane >> 3), tile.rows - 1));
        return first + uint64_t{row} * uint32_t(2 * p.a.row_stride);
      };
      lines_[0] = line(0);
      if (rows_ > 2) lines_[1] = line(1), lines_[2] = line(2), lines_[3] = line(3);
    }

    // Rows that are not read reach only accumulators that are never stored.
    template <int Slice>
    ONEDNN_OPS_INLINE Halves read() const {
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

    ONEDNN_OPS_INLINE void advance() {
      for (std::uintptr_t& line : lines_) line += 2 * S::kStep;
    }

   private:
    const int rows_;
    std::uintptr_t lines_[4] = {};
  };

  // Prefetches a. The sub-groups of a large tile share that, and a split barrier keeps them in
  // step.
  struct RowsAhead {
    BlockCursor<16, 32, kSplits ? 32 : 16> cursor;
    int k;

    ONEDNN_OPS_INLINE RowsAhead(const Gemm& p, const Tile<int32_t>& tile, unsigned sub_group, int k)
        : cursor(surface_of(p.a, tile.group, true, p.k, tile.row + tile.rows),
                 k + kStepsAheadOfA * S::kStep + (kSplits ? 0 : sub_group % 2 * 32),
                 tile.row + (kSplits ? 0 : sub_group / 2 * 16)),
          k(k) {}

    ONEDNN_OPS_INLINE void advance() {
      if constexpr (kSplits) cursor.template prefetch<32>();
      if constexpr (!kSplits) isa::arrive();
      cursor.prefetch();
      cursor.move_right(S::kStep);
      k += S::kStep;
    }
  };

  // One fragment's columns of b. Their scales are read a step early.
  template <class F>
  struct Columns {
    static constexpr int kLoads = Dequantizer<F, Type>::kLoads;
    BlockCursor<32, 8, 16> cursor;
    StepValues<bits_of(F::kScale), F::kScales> scales;
    StepValues<8, F::kScales> points;
    uint32_t next_scales = 0, next_points = 0, step_scales, step_points;
    Pairs codes[kLoads];
    Dequantizer<F, Type> dequantizer;

    ONEDNN_OPS_INLINE Columns(const Gemm& p, int group, int col, int lane, int k)
        : cursor(surface_of<F::kBits>(p.b, group, false, p.k, p.n), k / 32 * F::kBits, col) {
      each<kLinesAhead>([&](auto i)
                            ONEDNN_OPS_INLINE_LAMBDA { cursor.prefetch<i * kLineWords>(); });
      const int own = min<int>(col + lane, int(p.n) - 1);
      if constexpr (F::kScales > 0) scales = {p.b_scaling.scale, group, own};
      if constexpr (F::kHasZeroPoint) points = {p.b_scaling.zero_point, group, own};
      read_scales(k);
    }

    ONEDNN_OPS_INLINE void read_scales(int k) {
      if constexpr (F::kScales > 0) next_scales = scales.read(k);
      if constexpr (F::kHasZeroPoint) next_points = points.read(k);
    }

    ONEDNN_OPS_INLINE void read_next(int next_k) {
      each<kLoads>([&](auto i) ONEDNN_OPS_INLINE_LAMBDA {
        Pairs one[1];
        cursor.load_transposed<8 * i, 0>(one);
        codes[i] = one[0];
        if constexpr (i % 2 == 0) cursor.prefetch<8 * i + kLinesAhead * kLineWords>();
      });
      cursor.move_right(8 * kLoads);
      step_scales = next_scales, step_points = next_points;
      read_scales(next_k);
    }
  };

  template <class F>
  ONEDNN_OPS_INLINE void multiply(const Tile<int32_t>& tile, Place<S> place, unsigned sub_group,
                                  int lane, Span<int> span, AllAccumulators& acc) const {
    const Gemm& p = params.p;
    Columns<F> b[2] = {{p, tile.group, place.cols[0], lane, span.begin},
                       {p, tile.group, place.cols[1], lane, span.begin}};
    const auto read_b = [&](int k) ONEDNN_OPS_INLINE_LAMBDA {
      b[0].read_next(min(k + S::kStep, span.end - S::kStep));
      b[1].read_next(min(k + S::kStep, span.end - S::kStep));
    };
    const auto fragment = [&](auto slice, Columns<F>& of) ONEDNN_OPS_INLINE_LAMBDA {
      return of.dequantizer.template fragment<slice>(of.codes, of.step_scales, of.step_points,
                                                     p.b_scaling.scale.values.type == kFloat16);
    };

    if constexpr (kGathers) {
      GatheredRows a(p, tile, lane, span.begin);
#pragma nounroll
      for (int k = span.begin; k < span.end; k += S::kStep) {
        Halves from_a[kSlicesOfStep];
        read_b(k);
        each<kSlicesOfStep>([&](auto i)
                                ONEDNN_OPS_INLINE_LAMBDA { from_a[i] = a.template read<i>(); });
        a.advance();
        each<kSlicesOfStep>([&](auto slice) ONEDNN_OPS_INLINE_LAMBDA {
          ONEDNN_OPS_EACH_FRAGMENT
          for (int j = 0; j < 2; ++j)
            acc[0][j] = isa::multiply_add<Type>(from_a[slice], fragment(slice, b[j]), acc[0][j]);
          isa::keep_order();
        });
      }
    } else {
      BlockCursor<16, 16, 32> a(surface_of(p.a, tile.group, true, p.k, tile.row + tile.rows),
                                span.begin, place.row);
      RowsAhead ahead(p, tile, sub_group, span.begin);
#pragma nounroll
      do {
        read_b(ahead.k);
        ahead.advance();
        each<kSlicesOfStep>([&](auto slice) ONEDNN_OPS_INLINE_LAMBDA {
          Halves from_a[4];
          a.load<kFragmentK * slice, 0>(from_a);
          const Pairs from_b[] = {fragment(slice, b[0]), fragment(slice, b[1])};
          each<kRowFragments / 4>([&](auto band) ONEDNN_OPS_INLINE_LAMBDA {
            if constexpr (band > 0) a.load<kFragmentK * slice, 32 * band>(from_a);
            ONEDNN_OPS_EACH_FRAGMENT
            for (int i = 0; i < 8; ++i) {
              Accumulators& sums = acc[4 * band + i % 4][i / 4];
              sums = isa::multiply_add<Type>(from_a[i % 4], from_b[i / 4], sums);
            }
          });
          // Or else later slices' work would move up, and spill.
          isa::keep_order();
        });
        a.move_right(S::kStep);
        if constexpr (!kSplits) isa::wait();
      } while (ahead.k < span.end);
    }
    if constexpr (F::kElement == kFloat8E4M3 || F::kScale == kFloat8E4M3) {
      ONEDNN_OPS_EACH_FRAGMENT
      for (int j = 0; j < 2; ++j) {
        const float factor =
            b[j].dequantizer.met_nan() ? math::kNan : Dequantizer<F, Type>::kSumFactor;
        ONEDNN_OPS_EACH_FRAGMENT
        for (auto& row : acc) row[j] = row[j] * factor;
      }
    }
  }

  // The first sub-group gets the sums of all, in their order.
  ONEDNN_OPS_INLINE static void add_parts(sycl::nd_item<1> item, unsigned part, int lane,
                                          AllAccumulators& acc) {
    auto& sums = local_memory<Accumulators[S::kParts - 1][kRowFragments][2][S::kLanes]>(item);
    if (part > 0) {
      ONEDNN_OPS_EACH_FRAGMENT
      for (int i = 0; i < 2 * kRowFragments; ++i)
        sums[part - 1][i / 2][i % 2][lane] = acc[i / 2][i % 2];
    }
    isa::barrier();
    if (part == 0) {
#pragma nounroll
      for (const auto& other : sums) ONEDNN_OPS_EACH_FRAGMENT
      for (int i = 0; i < 2 * kRowFragments; ++i) acc[i / 2][i % 2] += other[i / 2][i % 2][lane];
    }
  }
};

}  // namespace onednn_ops::gpu::xe
