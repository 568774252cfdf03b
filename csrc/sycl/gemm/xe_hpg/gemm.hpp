// The GEMM on Xe-HPG (Arc A-series), which has dpas for 8 lanes and no 2D block loads.
// Work-items read 16-byte vectors of each operand and lay them out in local memory as whole
// fragments, which one block read then loads. The next step's vectors are in flight during this
// step's dpas.
//
// Each operand is bf16 or fp16, and dense along either dimension, in lines of whole vectors that
// are aligned to 16 bytes. library.cpp has the tiles.
#pragma once
#include "sycl/gemm/xe_hpg/io.hpp"
#include "sycl/gemm/xe_hpg/staging.hpp"
#include "sycl/gemm/xmx/endings.hpp"
#include "sycl/local_memory.hpp"

namespace onednn_ops::gpu::xe_hpg {

template <class S, int32_t Type, bool ADenseK, bool BDenseK, class Ending>
struct GemmKernel {
  static_assert(S::kLanes == 8);
  using AllAccumulators = AccumulatorsOf<S>;
  using StagerA = Stager<S, S::kRows, true, ADenseK>;
  using StagerB = Stager<S, S::kCols, false, BDenseK>;
  struct Stages {
    typename StagerA::Stage a;
    typename StagerB::Stage b;
  };
  static_assert(2 * sizeof(Stages) + sizeof(typename Ending::OwnParams) < 63 * 1024);
  static constexpr int kStageWords = sizeof(Stages) / 4;
  // Two of b at a time: with more, the large tile spills.
  static constexpr int kAtOnce = min(S::kColFragments, 2);
  using ReaderA = Reader<typename StagerA::Stage, S::kRowFragments>;
  using ReaderB = Reader<typename StagerB::Stage, kAtOnce>;

  // A work-item's place in a tile. As with zero_of, `zero` ties it to the loop that needs it.
  struct Share {
    unsigned sub_group, lane;
    int row, col;  // of its sub-group's accumulators
    bool inside;

    ONEDNN_OPS_INLINE Share(sycl::sub_group lanes, const Tile<int32_t>& tile, bool paired, int zero)
        : sub_group(lanes.get_group_linear_id() + zero),
          lane(lanes.get_local_linear_id() + zero),
          row(S::first_row(sub_group)),
          col(S::first_col(sub_group)),
          inside(row < tile.rows && col >> paired < tile.cols) {}
  };

  typename Ending::OwnParams params;

  auto get(sycl::ext::oneapi::experimental::properties_tag) const { return isa::properties<S>(); }

  void operator()(sycl::nd_item<1> item) const {
    // The large tile leaves no registers for the problem, or for what the compiler would work out
    // from it early. From local memory, it is read again after each barrier.
    auto& shared = local_memory<typename Ending::OwnParams>(item);
    if (item.get_local_id(0) == 0) shared = params;
    const sycl::sub_group lanes = item.get_sub_group();
    if constexpr (Ending::kOwnsTile) {
      const auto tile = find_own_tile<S, !ADenseK>(params, item, local_memory<Tile<int32_t>>(item));
      if (!tile.rows) return;
      AllAccumulators acc;
      clear<S>(acc);
      multiply(item, shared.p, shared.paired, tile, acc);
      const Place<S> place(shared.p, shared.paired, tile, lanes.get_group_linear_id());
      if (place.inside)
        Ending::template finish<S, Type, Io, ADenseK>(shared, tile, place,
                                                      lanes.get_local_linear_id(), acc);
    } else {
      isa::barrier();
      const Gemm& p = shared.p;
      for_each_tile(p, S::kTiling, item, [&](const Tile<int32_t>& tile) ONEDNN_OPS_INLINE_LAMBDA {
        AllAccumulators acc = {};
        multiply(item, p, false, tile, acc);
        const Share own(lanes, tile, false, zero_of(tile));
        if (own.inside) finish_fragments<S>(p, tile, own.row, own.col + own.lane, acc);
      });
    }
  }

  ONEDNN_OPS_INLINE void multiply(sycl::nd_item<1> item, const Gemm& p, bool paired,
                                  const Tile<int32_t>& tile, AllAccumulators& acc) const {
    auto& stages = local_memory<Stages[2]>(item);
    const sycl::sub_group lanes = item.get_sub_group();
    // The k loop is split where an operand's addresses cross a multiple of 4 GB, as a cursor's
    // addition has no carry. A span of one step uses no cursor.
#pragma nounroll
    for (int done = 0, k_size; done < tile.k_size; done += k_size) {
      const int k = tile.k + done;
      const Share own(lanes, tile, paired, k >> 31);
      StagerA a(p.a, offset_of(p.a, tile.group, tile.row, k), p.a.row_stride, p.a.col_stride,
                tile.rows, 0, own.sub_group, own.lane);
      StagerB b(p.b, offset_of(p.b, tile.group, k, tile.col), p.b.col_stride, p.b.row_stride,
                tile.cols, paired ? int(p.n) >> 1 : 0, own.sub_group, own.lane);
      k_size = tile.k_size - done;
      while (k_size > S::kStep && !(a.needs_no_carry(k_size) && b.needs_no_carry(k_size)))
        k_size = ceil_div(k_size / 2, S::kStep) * S::kStep;
      const auto stage = [&](Stages& to) ONEDNN_OPS_INLINE_LAMBDA {
        a.write(to.a);
        b.write(to.b);
        isa::barrier();
      };
      // The last step, which may be short, is taken first. So the loop needs no masks.
      const int whole = (k_size - 1) / S::kStep, last_k = whole * S::kStep;
      a.read_short(last_k, k_size - last_k);
      b.read_short(last_k, k_size - last_k);
      stage(stages[0]);
      a.rewind();
      b.rewind();
      ReaderA from_a(stages[0].a, own.row);
      ReaderB from_b(stages[0].b, own.col);
#pragma nounroll
      for (int left = whole; left > 0;) {
        // Unrolling by two makes each stage's addresses constants.
        ONEDNN_OPS_EACH_FRAGMENT
        for (int turn = 0; turn < 2; ++turn) {
          a.read_next();
          b.read_next();
          if (own.inside) step(from_a, from_b, turn ? -kStageWords : kStageWords, acc);
          stage(stages[1 - turn]);
          if (--left == 0) break;
        }
      }
      // Peeled from the loop: the compiler copies the result of a conditional load, and so waits
      // for it at once.
      if (own.inside) step(from_a, from_b, 0, acc);
      isa::barrier();
    }
  }

  // Multiplies the stage that the readers are at, and leaves them `to_next` words further on.
  ONEDNN_OPS_INLINE void step(ReaderA& a, ReaderB& b, int to_next, AllAccumulators& acc) const {
    ONEDNN_OPS_EACH_FRAGMENT
    for (int slice = 0; slice < S::kSlices; ++slice) {
      const int slices = slice + 1 < S::kSlices ? 1 : -slice, rest = slices == 1 ? 0 : to_next;
      Pairs from_a[S::kRowFragments];
      a.load(from_a);
      ONEDNN_OPS_EACH_FRAGMENT
      for (int first = 0; first < S::kColFragments; first += kAtOnce) {
        Pairs from_b[kAtOnce];
        b.load(from_b);
        ONEDNN_OPS_EACH_FRAGMENT
        for (int j = 0; j < kAtOnce; ++j) ONEDNN_OPS_EACH_FRAGMENT
        for (int i = 0; i < S::kRowFragments; ++i)
          acc[i][first + j] = isa::multiply_add<Type>(from_a[i], from_b[j], acc[i][first + j]);
        // Before the dpas, a move would have to wait for the loads to read their addresses.
        isa::keep_order();
        if (first == 0) a.move(0, slices, rest);
        if (first + kAtOnce < S::kColFragments)
          b.move(kAtOnce, 0, 0);
        else
          b.move(-first, slices, rest);
      }
    }
  }
};

}  // namespace onednn_ops::gpu::xe_hpg
