// The GEMM on Xe2, Xe3 and Xe-HPC: dpas on fragments that 2D block loads put straight into
// registers. The sub-groups share their operands through the L1 cache, which they prefetch into
// together, and a split barrier keeps them in step. Block loads cannot transpose 16-bit elements,
// so an a that is dense along its rows passes through local memory instead.
//
// Each operand is bf16 or fp16, and dense along either dimension. Its matrices start at multiples
// of 64 bytes, and its lines are a multiple of 16 bytes apart. library.cpp has the tiles.
#pragma once
#include "sycl/gemm/common/schedule.hpp"
#include "sycl/gemm/xmx/epilogue.hpp"
#include "sycl/gemm/xmx/intrinsics.hpp"
#include "sycl/local_memory.hpp"

namespace onednn_ops::gpu::xe {

using namespace xmx;

inline constexpr int kBlock = 32;  // the most elements a side of a block load

struct Params {
  Gemm p;
  bool plain_store;  // the result is only rounded, and block stores can write it
};

// One group's matrix, up to `lines` lines of `length` elements.
ONEDNN_OPS_INLINE Surface surface_of(const Matrix& matrix, int group, bool dense_rows, int length,
                                     int lines) {
  const int64_t pitch = dense_rows ? matrix.row_stride : matrix.col_stride;
  return {static_cast<uint16_t*>(matrix.data) + group * matrix.group_stride, 2 * length, lines,
          int(2 * pitch)};
}

template <class S, int32_t Type, bool ADenseK, bool BDenseK>
struct GemmKernel {
  static_assert(S::kLanes == 16 && S::kStep % kBlock == 0);
  static constexpr int kRowFragments = S::kRowFragments, kColFragments = S::kColFragments;
  // Where only b is prefetched, each sub-group takes one block every two steps.
  static constexpr int kPrefetchK = ADenseK ? S::kStep : 2 * S::kStep;
  // With few rows there is little arithmetic to hide memory latency, so prefetch further ahead.
  static constexpr int kPrefetches = (kRowFragments > 1 ? 128 : 192) / kPrefetchK;
  static constexpr int kTall = min(kRowFragments, kBlock / kFragmentRows);
  using AllAccumulators = Accumulators[kRowFragments][kColFragments];
  using BlockOfA = Halves[kRowFragments / kTall][2][kTall];  // the middle index is the slice

  Params params;

  auto get(sycl::ext::oneapi::experimental::properties_tag) const { return isa::properties<S>(); }

  void operator()(sycl::nd_item<1> item) const {
    const Gemm& p = params.p;
    const sycl::sub_group lanes = item.get_sub_group();
    const int sub_group = lanes.get_group_linear_id();
    const int row = S::first_row(sub_group), col = S::first_col(sub_group);

    for_each_tile(p, S::kTiling, item, [&](const Tile<int32_t>& tile) ONEDNN_OPS_INLINE_LAMBDA {
      AllAccumulators acc = {};
      const bool inside = row < tile.rows && col < tile.cols;
      if (tile.k_size > 0) multiply(item, tile, inside, acc);
      if (!inside) return;
      if (params.plain_store)
        store_plain(tile, tile.row + row, tile.col + col, acc);
      else
        finish_fragments<S>(p, tile, row, col + lanes.get_local_linear_id(), acc);
    });
  }

  ONEDNN_OPS_INLINE void multiply(sycl::nd_item<1> item, const Tile<int32_t>& tile, bool inside,
                                  AllAccumulators& acc) const {
    const Gemm& p = params.p;
    const int sub_group = item.get_sub_group().get_group_linear_id();
    // The surfaces end where the group does, so the next group's rows load as zeros.
    const int k_end = tile.k + tile.k_size, row_end = tile.row + tile.rows;
    const Surface a = ADenseK ? surface_of(p.a, tile.group, true, p.k, row_end)
                              : surface_of(p.a, tile.group, false, p.m, k_end);
    const Surface b = BDenseK ? surface_of(p.b, tile.group, false, p.k, p.n)
                              : surface_of(p.b, tile.group, true, p.n, k_end);
    const int row = tile.row + S::first_row(sub_group), col = tile.col + S::first_col(sub_group);

    // Each sub-group prefetches one block at a time, since a prefetch takes 7 more instructions.
    constexpr int kDeep = kPrefetchK / kBlock;
    constexpr int kABlocks = ADenseK ? ceil_div(S::kRows, kBlock) * kDeep : 0;
    constexpr int kBlocks = kABlocks + S::kCols / kBlock * kDeep;
    static_assert(kBlocks <= S::kSubGroups);
    const int block = sub_group % kBlocks;
    const bool of_a = block < kABlocks, dense_k = of_a ? ADenseK : BDenseK;
    const int side =
        (of_a ? tile.row : tile.col - kABlocks / kDeep * kBlock) + block / kDeep * kBlock;
    const int first_k = tile.k + block % kDeep * kBlock;
    const Surface shared = of_a ? a : b;
    Coordinate ahead = dense_k ? Coordinate{first_k, side} : Coordinate{side, first_k};
    const auto prefetch = [&]() ONEDNN_OPS_INLINE_LAMBDA {
      isa::prefetch<kBlock>(shared, ahead);
      ahead += dense_k ? Coordinate{kPrefetchK, 0} : Coordinate{0, kPrefetchK};
    };

#pragma nounroll
    for (int i = 0; i < kPrefetches; ++i) prefetch();
    if constexpr (!ADenseK) {
      add_staged(item, tile, a, b, prefetch, acc);
    } else {
#pragma nounroll
      for (int k = tile.k; k < k_end; k += S::kStep) {
        isa::arrive();
        prefetch();
        if (inside) {
          ONEDNN_OPS_EACH_FRAGMENT
          for (int part = 0; part < S::kStep; part += kBlock) {
            BlockOfA from_a;
            ONEDNN_OPS_EACH_FRAGMENT
            for (int i = 0; i < kRowFragments; i += kTall)
              isa::load(a, Coordinate{k + part, row + 8 * i}, from_a[i / kTall]);
            add_block(from_a, b, col, k + part, acc);
          }
        }
        isa::wait();
      }
    }
  }

  // Each sub-group stages 16 rows of one block of a, a step ahead. A paired load gives each lane
  // its row's vector of k, so the lanes' stores transpose it, and no register is moved.
  template <class Prefetch>
  ONEDNN_OPS_INLINE void add_staged(sycl::nd_item<1> item, const Tile<int32_t>& tile, Surface a,
                                    Surface b, Prefetch prefetch, AllAccumulators& acc) const {
    static_assert(S::kStep == 2 * kBlock && S::kSubRows == kBlock && S::kWorkItems == 2 * S::kRows);
    // A step as [block of k][32 rows][slice][row], so that a sub-group's block lies together.
    using Stage = Pairs[2][S::kRows / kBlock][2][kBlock];
    auto& stages = local_memory<Stage[2]>(item);
    const unsigned sub_group = item.get_sub_group().get_group_linear_id();
    const unsigned own_block = sub_group % 2, first = sub_group / 2 * S::kLanes;
    const unsigned own_row = first + item.get_sub_group().get_local_linear_id();
    const int band = S::first_row(sub_group) / kBlock, col = tile.col + S::first_col(sub_group);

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
        add_block(from_a, b, col, k, acc);
        // The last read of this stage comes before the barrier, after which others overwrite it.
        isa::load_local(stages[turn][1][band], from_a[0]);
        write(stages[1 - turn]);
        isa::release();
        add_block(from_a, b, col, k + kBlock, acc);
        isa::acquire();
        k += S::kStep;
        if (k >= tile.k + tile.k_size) return;
      }
    }
  }

  ONEDNN_OPS_INLINE void add_block(const BlockOfA& from_a, Surface b, int col, int k,
                                   AllAccumulators& acc) const {
    constexpr int kBlocks = BDenseK ? 1 : min(kColFragments, 2);  // as many as one load gives
    ONEDNN_OPS_EACH_FRAGMENT
    for (int first = 0; first < kColFragments; first += kBlocks) {
      Pairs from_b[kBlocks][2];
      load_b(b, k, col + 16 * first, from_b);
      ONEDNN_OPS_EACH_FRAGMENT
      for (int slice = 0; slice < 2; ++slice) ONEDNN_OPS_EACH_FRAGMENT
      for (int j = 0; j < kBlocks; ++j) ONEDNN_OPS_EACH_FRAGMENT
      for (int i = 0; i < kRowFragments; ++i)
        acc[i][first + j] = isa::multiply_add<Type>(from_a[i / kTall][slice][i % kTall],
                                                    from_b[j][slice], acc[i][first + j]);
    }
  }

  template <int Blocks>
  ONEDNN_OPS_INLINE void load_b(Surface b, int k, int col, Pairs (&to)[Blocks][2]) const {
    if constexpr (BDenseK) {
      ONEDNN_OPS_EACH_FRAGMENT
      for (int j = 0; j < Blocks; ++j) ONEDNN_OPS_EACH_FRAGMENT
      for (int slice = 0; slice < 2; ++slice)
        isa::load_transposed(b, Coordinate{(k >> 1) + 8 * slice, col + 16 * j}, to[j][slice]);
    } else {
      isa::load_paired(b, Coordinate{col, k}, to);
    }
  }

  ONEDNN_OPS_INLINE void store_plain(const Tile<int32_t>& tile, int row, int col,
                                     const AllAccumulators& acc) const {
    const Surface out =
        surface_of(params.p.out, tile.group, true, params.p.n, tile.row + tile.rows);
    ONEDNN_OPS_EACH_FRAGMENT
    for (int i = 0; i < kRowFragments; ++i) ONEDNN_OPS_EACH_FRAGMENT
    for (int j = 0; j < kColFragments; ++j) {
      Halves rounded;
      ONEDNN_OPS_EACH_FRAGMENT
      for (int r = 0; r < kFragmentRows; ++r) {
        Element<Type> element;
        narrow(acc[i][j][r], element);
        rounded[r] = element.bits;
      }
      isa::store(out, Coordinate{col + 16 * j, row + kFragmentRows * i}, rounded);
    }
  }
};

}  // namespace onednn_ops::gpu::xe
