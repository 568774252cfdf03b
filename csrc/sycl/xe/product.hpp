// The product on Xe2, Xe3 and Xe-HPC: dpas on fragments that 2D block loads put straight into
// registers. No local memory is used. The sub-groups share their operands
// through the L1 cache, which they prefetch into together, and a split barrier keeps them in step.
#pragma once
#include "sycl/schedule.hpp"
#include "sycl/xmx/fragments.hpp"
#include "sycl/xmx/surface.hpp"

namespace onednn_ops::gpu::xe {

using namespace xmx;

inline constexpr int kBlock = 32;  // the most elements a side of a block load

template <class Instructions>
struct Params {
  Product p;
  Instructions instructions;
  bool plain_store;  // the result is only rounded, and block stores can write it
};

// One group's matrix, up to `lines` lines of `length` elements.
ONEDNN_OPS_INLINE Surface surface_of(const Matrix& matrix, int group, bool dense_rows, int length,
                                     int lines) {
  const int64_t pitch = dense_rows ? matrix.row_stride : matrix.col_stride;
  return {static_cast<uint16_t*>(matrix.data) + group * matrix.group_stride, 2 * length, lines,
          int(2 * pitch)};
}

template <class Instructions, class S, int32_t Type, bool ADenseK, bool BDenseK>
struct ProductKernel {
  static_assert(S::kLanes == 16 && S::kStep % kBlock == 0);
  static constexpr int kRowFragments = S::kRowFragments, kColFragments = S::kColFragments;
  // Few rows leave little arithmetic to hide the wait for memory behind.
  static constexpr int kPrefetchSteps = (kRowFragments > 1 ? 128 : 192) / S::kStep;
  static constexpr int kTall = lesser(kRowFragments, kBlock / kFragmentRows);
  using AllSums = Sums[kRowFragments][kColFragments];

  Params<Instructions> params;

  auto get(sycl::ext::oneapi::experimental::properties_tag) const {
    return Instructions::template properties<S>();
  }

  void operator()(sycl::nd_item<1> item) const {
    const Product& p = params.p;
    const sycl::sub_group lanes = item.get_sub_group();
    const int sub_group = lanes.get_group_linear_id();
    const int row = S::first_row(sub_group), col = S::first_col(sub_group);

    for_each_tile(p, S::kTiling, item, [&](const Tile<int32_t>& tile) ONEDNN_OPS_INLINE_LAMBDA {
      AllSums sums = {};
      const bool inside = row < tile.rows && col < tile.cols;
      if (tile.depth > 0) multiply(tile, sub_group, inside, sums);
      if (!inside) return;
      if (params.plain_store)
        store_plain(tile, tile.row + row, tile.col + col, sums);
      else
        finish_fragments<S>(p, tile, row, col + lanes.get_local_linear_id(), sums);
    });
  }

  ONEDNN_OPS_INLINE void multiply(const Tile<int32_t>& tile, int sub_group, bool inside,
                                  AllSums& sums) const {
    const Product& p = params.p;
    // The surfaces end where the group does, so the next group's rows load as zeros.
    const int k_end = tile.k + tile.depth, row_end = tile.row + tile.rows;
    const Surface a = ADenseK ? surface_of(p.a, tile.group, true, p.k, row_end)
                              : surface_of(p.a, tile.group, false, p.m, k_end);
    const Surface b = BDenseK ? surface_of(p.b, tile.group, false, p.k, p.n)
                              : surface_of(p.b, tile.group, true, p.n, k_end);
    const int row = tile.row + S::first_row(sub_group), col = tile.col + S::first_col(sub_group);

    // Each sub-group prefetches one block of a step, since a prefetch takes 7 more instructions.
    constexpr int kDeep = S::kStep / kBlock, kABlocks = ceil_div(S::kRows, kBlock) * kDeep;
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
      params.instructions.template prefetch<kBlock>(shared, ahead);
      ahead += dense_k ? Coordinate{S::kStep, 0} : Coordinate{0, S::kStep};
    };

#pragma nounroll
    for (int i = 0; i < kPrefetchSteps; ++i) prefetch();
#pragma nounroll
    for (int k = tile.k; k < k_end; k += S::kStep) {
      params.instructions.arrive();
      prefetch();
      if (inside) {
        ONEDNN_OPS_EACH_FRAGMENT
        for (int part = 0; part < S::kStep; part += kBlock)
          add_block(a, b, row, col, k + part, sums);
      }
      params.instructions.wait();
    }
  }

  ONEDNN_OPS_INLINE void add_block(Surface a, Surface b, int row, int col, int k,
                                   AllSums& sums) const {
    Halves from_a[kRowFragments / kTall][2][kTall];
    ONEDNN_OPS_EACH_FRAGMENT
    for (int i = 0; i < kRowFragments; i += kTall) load_a(a, row + 8 * i, k, from_a[i / kTall]);
    constexpr int kBlocks = lesser(kColFragments, 2);
    Pairs from_b[kColFragments / kBlocks][kBlocks][2];
    ONEDNN_OPS_EACH_FRAGMENT
    for (int j = 0; j < kColFragments; j += kBlocks)
      load_b(b, k, col + 16 * j, from_b[j / kBlocks]);
    ONEDNN_OPS_EACH_FRAGMENT
    for (int slice = 0; slice < 2; ++slice) ONEDNN_OPS_EACH_FRAGMENT
    for (int j = 0; j < kColFragments; ++j) ONEDNN_OPS_EACH_FRAGMENT
    for (int i = 0; i < kRowFragments; ++i)
      sums[i][j] = params.instructions.template multiply_add<Type>(
          from_a[i / kTall][slice][i % kTall], from_b[j / kBlocks][j % kBlocks][slice], sums[i][j]);
  }

  ONEDNN_OPS_INLINE void load_a(Surface a, int row, int k, Halves (&to)[2][kTall]) const {
    if constexpr (ADenseK) {
      params.instructions.load(a, Coordinate{k, row}, to);
    } else {
      // Only 32-bit elements can be transposed. That gives each lane its k, with 16 rows in pairs.
      using Sixteen = short __attribute__((ext_vector_type(16)));
      ONEDNN_OPS_EACH_FRAGMENT
      for (int slice = 0; slice < 2; ++slice) ONEDNN_OPS_EACH_FRAGMENT
      for (int i = 0; i < kTall; i += 2) {
        Pairs rows;
        params.instructions.load_transposed(a, Coordinate{(row >> 1) + 4 * i, k + 16 * slice},
                                            rows);
        to[slice][i] = bit_cast<Sixteen>(rows).lo;
        to[slice][i + 1] = bit_cast<Sixteen>(rows).hi;
      }
    }
  }

  template <int Blocks>
  ONEDNN_OPS_INLINE void load_b(Surface b, int k, int col, Pairs (&to)[Blocks][2]) const {
    if constexpr (BDenseK) {
      ONEDNN_OPS_EACH_FRAGMENT
      for (int j = 0; j < Blocks; ++j) ONEDNN_OPS_EACH_FRAGMENT
      for (int slice = 0; slice < 2; ++slice)
        params.instructions.load_transposed(b, Coordinate{(k >> 1) + 8 * slice, col + 16 * j},
                                            to[j][slice]);
    } else {
      params.instructions.load_paired(b, Coordinate{col, k}, to);
    }
  }

  ONEDNN_OPS_INLINE void store_plain(const Tile<int32_t>& tile, int row, int col,
                                     const AllSums& sums) const {
    const Surface out =
        surface_of(params.p.out, tile.group, true, params.p.n, tile.row + tile.rows);
    ONEDNN_OPS_EACH_FRAGMENT
    for (int i = 0; i < kRowFragments; ++i) ONEDNN_OPS_EACH_FRAGMENT
    for (int j = 0; j < kColFragments; ++j) {
      Halves rounded;
      ONEDNN_OPS_EACH_FRAGMENT
      for (int r = 0; r < kFragmentRows; ++r) {
        Element<Type> element;
        narrow(sums[i][j][r], element);
        rounded[r] = element.bits;
      }
      params.instructions.store(out, Coordinate{col + 16 * j, row + kFragmentRows * i}, rounded);
    }
  }
};

}  // namespace onednn_ops::gpu::xe
