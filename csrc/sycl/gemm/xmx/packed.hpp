// The GEMM of 16-bit rows by weights that are dense along k: packed ones, and for decoding floats.
//
// Each lane reads its own column's codes, dequantizes them and hands them to dpas. Each format has
// its own loop. The engine's Rows give it a: a sub-group calls begin_step; for each slice, read of
// each band of fragments, and end_slice; end_step; and after the last step, end. One that has
// nothing to multiply calls stand_by, for the others' sake.
#pragma once
#include "sycl/gemm/xmx/dequantize.hpp"
#include "sycl/gemm/xmx/fused_epilogue.hpp"
#include "sycl/local_memory.hpp"

namespace onednn_ops::gpu::xmx {

struct PackedParams : Params {
  int32_t format;  // its place in Formats
};

// A sub-group's share of a tile.
template <class S>
struct Share {
  unsigned part, sub_group;  // of a split k, and within that
  int lane, most;            // the longest part
  Span<int> span;
  Place<S> place;

  ONEDNN_OPS_INLINE Share(const Params& params, const Tile<int32_t>& tile, sycl::sub_group lanes)
      : part(S::kParts > 1 ? lanes.get_group_linear_id() / S::kPartSubGroups : 0),
        sub_group(lanes.get_group_linear_id() % S::kPartSubGroups),
        lane(lanes.get_local_linear_id()),
        // A part is whole cache lines of 4-bit weights.
        most(S::kParts > 1
                 ? ceil_div(unsigned(tile.k_size), 2 * S::kStep * S::kParts) * 2 * S::kStep
                 : tile.k_size),
        span{int(part) * most, min<int>((part + 1) * most, tile.k_size)},
        place(params.p, params.paired, tile, sub_group) {}
};

template <class S, int32_t Type, class Io>
struct PackedKernel {
  static_assert(S::kColFragments == 2 && S::kStep == kPackedStep);
  static constexpr int kRowFragments = S::kRowFragments;
  // Xe-HPG's registers are half as wide, so its large tile has few to spare.
  static constexpr bool kIsTight = S::kLanes == 8 && kRowFragments > 4;
  using Rows = typename Io::template Rows<S>;
  using Sums = Accumulators[S::kPartSubGroups][kRowFragments][2][S::kLanes];
  union Memory {
    typename Rows::Memory rows;
    struct {
      Tile<int32_t> tile;
      std::conditional_t<(S::kParts > 1), Sums, char> parts[max(S::kParts - 1, 1)];
    } rest;
  };

  PackedParams params;

  auto get(sycl::ext::oneapi::experimental::properties_tag) const { return isa::properties<S>(); }

  void operator()(sycl::nd_item<1> item) const {
    Memory& memory = local_memory<Memory>(item);
    // From local memory, these are read where they are needed, and hold no register until then.
    const PackedParams* from = &params;
    Tile<int32_t>* found = &memory.rest.tile;
    if constexpr (kIsTight) {
      auto& shared = local_memory<PackedParams>(item);
      if (item.get_local_id(0) == 0) shared = params;
      from = &shared, found = &local_memory<Tile<int32_t>>(item);
    }
    Tile<int32_t> tile = find_own_tile<S>(params, item, *found);
    if (!tile.rows) return;
    Share<S> own(*from, tile, item.get_sub_group());
    AccumulatorsOf<S> acc;
    clear<S>(acc);
    if (own.place.inside && own.span.begin < own.span.end)
      Formats::find([&](int format, auto known) ONEDNN_OPS_INLINE_LAMBDA {
        if (format != from->format) return false;
        if constexpr (kRowFragments == 1 || decltype(known)::kBits < 16)
          multiply<decltype(known)>(from->p, tile, own, memory, acc);
        return true;
      });
    else
      Rows::stand_by(from->p, tile, own, memory.rows);
    if constexpr (S::kParts > 1) add_parts(memory.rest.parts, own, acc);
    if constexpr (kIsTight) tile = *found, own = {*from, tile, item.get_sub_group()};
    if (own.part == 0 && own.place.inside)
      Epilogue<S, Type, Io, true>(*from, tile, own.place, acc).finish(own.lane);
  }

  // One fragment's columns of b. Their scales are read a step early.
  template <class F>
  struct Columns {
    typename Io::template Codes<F::kBits> reader;
    StepValues<bits_of(F::kScale), F::kScales, S::kLanes> scales;
    StepValues<8, F::kScales, S::kLanes> points;
    uint32_t next_scales = 0, next_points = 0, step_scales, step_points;
    Dequantizer<F, Type, S::kLanes, kIsTight> dequantizer;
    typename decltype(dequantizer)::Codes codes;

    ONEDNN_OPS_INLINE Columns(const Gemm& p, int group, int col, const Share<S>& own)
        : Columns(p, group, col, min<int>(col + own.lane, int(p.n) - 1), own.span) {}

    ONEDNN_OPS_INLINE Columns(const Gemm& p, int group, int col, int own_col, Span<int> span)
        : reader(p, group, col, own_col, span) {
      if constexpr (F::kScales > 0) scales = {p.b_scaling.scale, group, own_col};
      if constexpr (F::kHasZeroPoint) points = {p.b_scaling.zero_point, group, own_col};
      read_scales(span.begin);
    }

    ONEDNN_OPS_INLINE void read_scales(int k) {
      if constexpr (F::kScales > 0) next_scales = scales.read(k);
      if constexpr (F::kHasZeroPoint) next_points = points.read(k);
    }

    ONEDNN_OPS_INLINE void read_next(int next_k) {
      reader.read_next(codes);
      step_scales = next_scales, step_points = next_points;
      read_scales(next_k);
    }
  };

  template <class F>
  ONEDNN_OPS_INLINE static void multiply(const Gemm& p, const Tile<int32_t>& tile,
                                         const Share<S>& own, Memory& memory,
                                         AccumulatorsOf<S>& acc) {
    // Where registers allow, the first band of a is on its way while b is dequantized.
    constexpr bool kReadsEarly = !kIsTight || (F::kBits == 4 && F::kScale != kE8M0);
    constexpr int kBand = min(kRowFragments, kReadsEarly ? 4 : 2);
    const bool has_float16_scales = p.b_scaling.scale.values.type == kFloat16;
    Columns<F> b[2] = {{p, tile.group, own.place.cols[0], own},
                       {p, tile.group, own.place.cols[1], own}};
    const auto fragment = [&](auto slice, Columns<F>& of) ONEDNN_OPS_INLINE_LAMBDA {
      return of.dequantizer.template fragment<slice>(of.codes, of.step_scales, of.step_points,
                                                     has_float16_scales);
    };
    Rows a(p, tile, own, memory.rows);
    int k = own.span.begin;
#pragma nounroll
    do {
      k += S::kStep;
      b[0].read_next(min(k, own.span.end - S::kStep));
      b[1].read_next(min(k, own.span.end - S::kStep));
      a.begin_step();
      each<kSlicesOfStep>([&](auto slice) ONEDNN_OPS_INLINE_LAMBDA {
        if constexpr (F::kBits == 16 && slice == kSlicesOfStep / 2)
          b[0].reader.read_next(b[0].codes), b[1].reader.read_next(b[1].codes);
        typename Rows::Fragment from_a[kBand];
        if constexpr (kReadsEarly) a.template read<slice, 0>(from_a);
        const Pairs from_b[] = {fragment(slice, b[0]), fragment(slice, b[1])};
        each<kRowFragments / kBand>([&](auto band) ONEDNN_OPS_INLINE_LAMBDA {
          if constexpr (band > 0 || !kReadsEarly) a.template read<slice, band>(from_a);
          ONEDNN_OPS_EACH_FRAGMENT
          for (int i = 0; i < 2 * kBand; ++i) {
            Accumulators& sums = acc[kBand * band + i % kBand][i / kBand];
            sums = isa::multiply_add<Type>(from_a[i % kBand], from_b[i / kBand], sums);
          }
        });
        // Or else later slices' work would move up, and spill.
        isa::keep_order();
        a.end_slice(slice);
      });
      a.end_step();
    } while (k < own.span.end);
    a.end();

    if constexpr (F::kElement == kFloat8E4M3 || F::kScale == kFloat8E4M3) {
      ONEDNN_OPS_EACH_FRAGMENT
      for (int j = 0; j < 2; ++j) {
        const float factor = b[j].dequantizer.met_nan() ? math::kNan : b[j].dequantizer.kSumFactor;
        ONEDNN_OPS_EACH_FRAGMENT
        for (auto& row : acc) row[j] = row[j] * factor;
      }
    }
  }

  // The first part gets the sums of all, in their order.
  ONEDNN_OPS_INLINE static void add_parts(Sums* others, const Share<S>& own,
                                          AccumulatorsOf<S>& acc) {
    if (own.part > 0) {
      ONEDNN_OPS_EACH_FRAGMENT
      for (int i = 0; i < 2 * kRowFragments; ++i)
        others[own.part - 1][own.sub_group][i / 2][i % 2][own.lane] = acc[i / 2][i % 2];
    }
    isa::barrier();
    if (own.part == 0) {
#pragma nounroll
      for (int other = 0; other < S::kParts - 1; ++other) ONEDNN_OPS_EACH_FRAGMENT
      for (int i = 0; i < 2 * kRowFragments; ++i)
        acc[i / 2][i % 2] += others[other][own.sub_group][i / 2][i % 2][own.lane];
    }
  }
};

}  // namespace onednn_ops::gpu::xmx
