// The GEMM on Xe2, Xe3 and Xe-HPC: dpas on fragments that 2D block loads put straight into
// registers. The sub-groups share their operands through the L1 cache, which they prefetch into
// together, and a split barrier keeps them in step. Block loads cannot transpose 16-bit elements,
// so an a that is dense along its rows passes through local memory instead.
//
// Each operand is bf16 or fp16, and dense along either dimension. Its matrices start at multiples
// of 64 bytes, and its lines are a multiple of 16 bytes apart. library.cpp has the tiles.
#pragma once
#include "sycl/gemm/xe/io.hpp"
#include "sycl/gemm/xmx/endings.hpp"
#include "sycl/local_memory.hpp"

namespace onednn_ops::gpu::xe {

inline constexpr int kBlock = 32;  // the most elements a side of a block load

template <class S, int32_t Type, bool ADenseK, bool BDenseK, class Ending>
struct GemmKernel {
  static_assert(S::kLanes == 16 && S::kStep % kBlock == 0);
  static constexpr int kRowFragments = S::kRowFragments, kColFragments = S::kColFragments;
  // Where only b is prefetched, each sub-group takes one block every two steps.
  static constexpr int kPrefetchK = ADenseK ? S::kStep : 2 * S::kStep;
  // With few rows there is little arithmetic to hide memory latency, so prefetch further ahead.
  static constexpr int kPrefetches = (kRowFragments > 1 ? 128 : 192) / kPrefetchK;
  static constexpr int kTall = min(kRowFragments, kBlock / kFragmentRows);
  using AllAccumulators = AccumulatorsOf<S>;
  using BlockOfA = Halves[kRowFragments / kTall][2 * kTall];  // a slice's fragments lie together
  static constexpr int kHalf = Place<S>::kHalf, kHalves = kColFragments / kHalf;
  // The general kernels are the ones that Xe-HPC runs.
  template <int Bits, int Cols, int Rows, int Count>
  using Cursor = BlockCursor<Bits, Cols, Rows, Count, Ending::kOwnsTile>;
  using CursorOfB =
      std::conditional_t<BDenseK, Cursor<32, 8, 16, 1>, Cursor<16, 16, kBlock, kHalf>>;

  typename Ending::OwnParams params;

  auto get(sycl::ext::oneapi::experimental::properties_tag) const { return isa::properties<S>(); }

  void operator()(sycl::nd_item<1> item) const {
    const Gemm& p = params.p;
    const sycl::sub_group lanes = item.get_sub_group();
    const auto body = [&](const Tile<int32_t>& tile) ONEDNN_OPS_INLINE_LAMBDA {
      const Place<S> place(p, Ending::kOwnsTile && params.paired, tile,
                           lanes.get_group_linear_id());
      const int lane = lanes.get_local_linear_id();
      AllAccumulators acc;
      clear<S>(acc);
      if (tile.k_size > 0) multiply(item, tile, place, acc);
      if (!place.inside) return;
      if constexpr (Ending::kOwnsTile)
        Ending::template finish<S, Type, Io, ADenseK>(params, tile, place, lane, acc);
      else
        finish_fragments<S>(p, tile, place.row - tile.row, place.cols[0] - tile.col + lane, acc);
    };
    if constexpr (Ending::kOwnsTile) {
      const auto tile = find_own_tile<S, !ADenseK>(params, item, local_memory<Tile<int32_t>>(item));
      if (tile.rows) body(tile);
    } else {
      for_each_tile(p, S::kTiling, item, body);
    }
  }

  ONEDNN_OPS_INLINE void multiply(sycl::nd_item<1> item, const Tile<int32_t>& tile, Place<S> place,
                                  AllAccumulators& acc) const {
    const Gemm& p = params.p;
    // The surfaces end where the group does, so the next group's rows load as zeros.
    const int k_end = tile.k + tile.k_size, row_end = tile.row + tile.rows;
    const Surface a = ADenseK ? surface_of(p.a, tile.group, true, p.k, row_end)
                              : surface_of(p.a, tile.group, false, p.m, k_end);
    const Surface b = BDenseK ? surface_of(p.b, tile.group, false, p.k, p.n)
                              : surface_of(p.b, tile.group, true, p.n, k_end);
    CursorOfB from_b[kHalves];
    ONEDNN_OPS_EACH_FRAGMENT
    for (int i = 0; i < kHalves; ++i)
      from_b[i] =
          BDenseK ? CursorOfB(b, tile.k >> 1, place.cols[i]) : CursorOfB(b, place.cols[i], tile.k);

    // Each sub-group prefetches one block at a time.
    constexpr unsigned kDeep = kPrefetchK / kBlock, kAcross = S::kCols / kBlock;
    constexpr unsigned kABlocks = ADenseK ? ceil_div(S::kRows, kBlock) * kDeep : 0;
    constexpr unsigned kBlocks = kABlocks + kAcross * kDeep;
    static_assert(kBlocks <= S::kSubGroups);
    const unsigned block = item.get_sub_group().get_group_linear_id() % kBlocks;
    const bool of_a = block < kABlocks, dense_k = of_a ? ADenseK : BDenseK;
    const unsigned across = (block - kABlocks) / kDeep;
    const bool is_linear_term = Ending::kOwnsTile && params.paired && across >= kAcross / 2;
    const int side =
        of_a ? tile.row + block / kDeep * kBlock
             : tile.col + across * kBlock + (is_linear_term ? (int(p.n) - S::kCols) >> 1 : 0);
    const int first_k = tile.k + block % kDeep * kBlock;
    BlockCursor<16, kBlock, kBlock> ahead(of_a ? a : b, dense_k ? first_k : side,
                                          dense_k ? side : first_k);
    const auto prefetch = [&]() ONEDNN_OPS_INLINE_LAMBDA {
      ahead.prefetch();
      if constexpr (ADenseK || BDenseK) ahead.move_right(dense_k ? kPrefetchK : 0);
      if constexpr (!BDenseK) ahead.move_down(dense_k ? 0 : kPrefetchK);
    };

    ONEDNN_OPS_EACH_FRAGMENT
    for (int i = 0; i < kPrefetches; ++i) prefetch();
    if constexpr (!ADenseK) {
      add_staged(item, tile, a, from_b, prefetch, acc);
    } else {
      Cursor<16, 16, kFragmentRows * kTall, 2> from_a(a, tile.k, place.row);
      const auto for_each_step = [&](auto step) ONEDNN_OPS_INLINE_LAMBDA {
#pragma nounroll
        for (int k = tile.k; k < k_end; k += S::kStep) {
          isa::arrive();
          prefetch();
          step();
          isa::wait();
        }
      };
      if (!place.inside) return for_each_step([] {});
      for_each_step([&]() ONEDNN_OPS_INLINE_LAMBDA {
        each<S::kStep / kBlock>([&](auto part) ONEDNN_OPS_INLINE_LAMBDA {
          BlockOfA block;
          each<kRowFragments / kTall>([&](auto i) ONEDNN_OPS_INLINE_LAMBDA {
            from_a.template load<part * kBlock, i * kBlock>(block[i]);
          });
          add_block<part * kBlock>(block, from_b, acc);
        });
        from_a.move_right(S::kStep);
        advance(from_b);
      });
    }
  }

  // Each sub-group stages 16 rows of one block of a, a step ahead. A paired load gives each lane
  // its row's vector of k, so the lanes' stores transpose it, and no register is moved.
  template <class Prefetch>
  ONEDNN_OPS_INLINE void add_staged(sycl::nd_item<1> item, const Tile<int32_t>& tile, Surface a,
                                    CursorOfB (&b)[kHalves], Prefetch prefetch,
                                    AllAccumulators& acc) const {
    static_assert(S::kStep == 2 * kBlock && S::kSubRows == kBlock && S::kWorkItems == 2 * S::kRows);
    // A step as [block of k][32 rows][slice][row], so that a sub-group's block lies together.
    using Stage = Pairs[2][S::kRows / kBlock][2][kBlock];
    auto& stages = local_memory<Stage[2]>(item);
    const unsigned sub_group = item.get_sub_group().get_group_linear_id();
    const unsigned own_block = sub_group % 2, first = sub_group / 2 * S::kLanes;
    const unsigned own_row = first + item.get_sub_group().get_local_linear_id();
    const int band = S::first_row(sub_group) / kBlock;

    Pairs own[1][2];
    const auto read = [&](int k) ONEDNN_OPS_INLINE_LAMBDA {
      const Coordinate at{tile.row + int(first), k + int(own_block) * kBlock};
      isa::load_paired(a, at, own);
    };
    const auto write = [&](Stage& stage) ONEDNN_OPS_INLINE_LAMBDA {
      auto& to = stage[own_block][own_row / kBlock];
      to[0][own_row % kBlock] = own[0][0];
      to[1][own_row % kBlock] = own[0][1];
    };
    read(tile.k);
    write(stages[0]);
    isa::release();
    isa::acquire();
#pragma nounroll
    for (int k = tile.k;;) {
      prefetch();
      ONEDNN_OPS_EACH_FRAGMENT
      for (int turn = 0; turn < 2; ++turn) {
        read(k + S::kStep);
        BlockOfA from_a;
        isa::load_local(stages[turn][0][band], from_a[0]);
        add_block<0>(from_a, b, acc);
        // The last read of this stage comes before the barrier, after which others overwrite it.
        isa::load_local(stages[turn][1][band], from_a[0]);
        write(stages[1 - turn]);
        isa::release();
        add_block<kBlock>(from_a, b, acc);
        advance(b);
        isa::acquire();
        k += S::kStep;
        if (k >= tile.k + tile.k_size) return;
      }
    }
  }

  ONEDNN_OPS_INLINE static void advance(CursorOfB (&b)[kHalves]) {
    ONEDNN_OPS_EACH_FRAGMENT
    for (CursorOfB& half : b) BDenseK ? half.move_right(S::kStep / 2) : half.move_down(S::kStep);
  }

  // The block that begins `K` into the step.
  template <int K>
  ONEDNN_OPS_INLINE static void add_block(const BlockOfA& from_a, const CursorOfB (&b)[kHalves],
                                          AllAccumulators& acc) {
    constexpr int kAtOnce = BDenseK ? min(kColFragments, 2) : kHalf;
    each<kColFragments / kAtOnce>([&](auto part) ONEDNN_OPS_INLINE_LAMBDA {
      Pairs from_b[2 * kAtOnce];  // a fragment's slices lie together
      if constexpr (!BDenseK) {
        b[part].template load_paired<0, K>(from_b);
      } else if constexpr (kAtOnce == 2) {
        b[part].template load_four_transposed<K / 2, 16 * (kHalf - 1)>(b[kHalf > 1 ? part : 1],
                                                                       from_b);
      } else {
        each<2>([&](auto slice) ONEDNN_OPS_INLINE_LAMBDA {
          Pairs one[1];
          b[0].template load_transposed<K / 2 + 8 * slice, 0>(one);
          from_b[slice] = one[0];
        });
      }
      ONEDNN_OPS_EACH_FRAGMENT
      for (int slice = 0; slice < 2; ++slice) ONEDNN_OPS_EACH_FRAGMENT
      for (int j = 0; j < kAtOnce; ++j) ONEDNN_OPS_EACH_FRAGMENT
      for (int i = 0; i < kRowFragments; ++i) {
        Accumulators& sums = acc[i][part * kAtOnce + j];
        sums = isa::multiply_add<Type>(from_a[i / kTall][slice * kTall + i % kTall],
                                       from_b[2 * j + slice], sums);
      }
    });
  }
};

}  // namespace onednn_ops::gpu::xe
