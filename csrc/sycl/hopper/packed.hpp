// The Hopper product for low precision: 16-bit rows of a, by a b that stays packed in local memory.
// wgmma can take its first operand from registers, so this works out the transposed product. Each
// weight is expanded once for all of a tile's rows, while the other consumer multiplies.
#pragma once
#include <sycl/sycl.hpp>

#include "sycl/hopper/expand.hpp"
#include "sycl/hopper/producers.hpp"
#include "sycl/hopper/wgmma.hpp"
#include "sycl/staged_sums.hpp"

namespace onednn_ops::gpu::hopper {

template <class S, int32_t Type, bool BDenseK>
struct PackedKernel {
  using Sums = float[S::kRows / 2];
  static constexpr int kStagedRows = lesser(S::kRows, 32);
  using Staged = StagedSums<kStagedRows, kLine, S::kSplitsDepth ? 2 : 8>;
  static_assert(S::kBuffersAt + 2 * sizeof(Staged) == S::kControlAt);
  Params params;

  [[intel::max_work_group_size(1, 1, S::kWorkItems),
    intel::min_work_groups_per_cu(S::kPerComputeUnit)]] void
  operator()(sycl::nd_item<1> item) const {
    const Ring<S> ring = open_ring<S>(params, item, 1);
    const int warp = ptx::uniform(item.get_local_id(0) / 32);
    if (warp >= 4 * S::kConsumers) {
      if constexpr (!S::kSplitsDepth) ptx::give_up_registers<56>();
      if (warp == 4 * S::kConsumers)
        feed_ring<S, true>(params, item, ring, [&](auto... arguments) ONEDNN_OPS_INLINE_LAMBDA { load_b(arguments...); });
    } else {
      if constexpr (!S::kSplitsDepth) ptx::take_registers<224>();
      ptx::follow_earlier_kernel();
      consume(ring, warp / 4, warp % 4);
    }
  }

  // The tensor map counts bytes.
  ONEDNN_OPS_INLINE void load_b(const Ring<S>& ring, const Tile<int32_t>& tile, int k,
                                int a_bytes) const {
    const int bits = bits_of(params.p.b.type), pieces = ceil_div(tile.cols, kLine);
    const auto along = [&](bool dense, int index) { return dense ? index / 8 * bits : index; };
    ptx::arrive_expecting(ring.full(), a_bytes + S::kLayers * pieces * kLine * kLine / 8 * bits);
#pragma unroll
    for (int layer = 0; layer < S::kLayers; ++layer)
#pragma unroll
      for (int piece = 0; piece < S::kPieces; ++piece)
        if (piece < pieces)
          load_box(ring.b(layer) + piece * S::kBBytes, offsetof(Params, b_map), BDenseK,
                   along(BDenseK, k + layer * kLine), along(!BDenseK, tile.col + piece * kLine),
                   plane_of(params.p.b, tile), ring.full());
  }

  ONEDNN_OPS_INLINE void consume(Ring<S> ring, int consumer, int warp) const {
    const int first_col = S::kSplitsDepth ? 0 : consumer * kLine;
    while (true) {
      ring.wait_full();
      const Tile<int32_t> tile = ring.tile();
      const int rows = ptx::uniform(tile.rows), depth = ptx::uniform(tile.depth);
      if (rows == 0) break;

      Sums sums = {};
      const bool outside = first_col >= ptx::uniform(tile.cols);
      if (depth == 0 || outside)
        ring.skip(depth);
      else if (S::kRows == 256 && rows <= 128)
        multiply<lesser(S::kRows, 128)>(ring, tile, depth, consumer, warp, sums);
      else
        multiply<S::kRows>(ring, tile, depth, consumer, warp, sums);
      if (!outside) finish(ring, tile, consumer, warp, sums);
    }
  }

  template <int Rows>
  ONEDNN_OPS_INLINE void multiply(Ring<S>& ring, const Tile<int32_t>& tile, int depth, int consumer,
                                  int warp, Sums& sums) const {
    constexpr int kApart = S::kSplitsDepth ? S::kConsumers : 1;
    const Product& p = params.p;
    const int lane = ptx::lane(), piece = S::kSplitsDepth ? 0 : consumer;
    const int first_layer = S::kSplitsDepth ? consumer : 0, col = tile.col + piece * kLine + 16 * warp;
    BlockValues<BDenseK> scales(p.b_scaling.scale, p, tile.group, col, lane);
    BlockValues<BDenseK> zero_points(p.b_scaling.zero_point, p, tile.group, col, lane);
    const auto load_values = [&](int k) ONEDNN_OPS_INLINE_LAMBDA {
      scales.load(k, depth - 1, lane);
      zero_points.load(k, depth - 1, lane);
    };
    load_values(first_layer * kLine);
    __builtin_assume(depth > 0);
#pragma nounroll
    for (int done = 0; done < depth; done += S::kStep, ring.advance()) {
      ring.wait_full();
#pragma nounroll
      for (int layer = first_layer; layer < S::kLayers; layer += kApart) {
        float scale[2], zero_point[2];
        scales.widen_to(scale, 1);
        zero_points.widen_to(zero_point, 0);
        load_values(done + (layer + kApart) * kLine);
        Expansion<Type, BDenseK> b;
        b.template expand<S::kMostBits>(p.b.type, ring.b(layer) + piece * S::kBBytes, warp, lane, scale, zero_point);
        wgmma::pin(b.fragments);
        wgmma::pin(sums);
        wgmma::begin();
#pragma unroll
        for (int slice = 0; slice < b.kSlices; ++slice)
          wgmma::multiply<Rows, Type>(sums, b.fragments[slice], {ring.a(layer)}, slice);
        wgmma::commit();
        wgmma::wait<0>();
        wgmma::pin(sums);
      }
      if (lane == 0) ptx::arrive(ring.empty());
    }
  }

  // The sums are transposed on their way through local memory.
  ONEDNN_OPS_INLINE void finish(const Ring<S>& ring, const Tile<int32_t>& tile, int consumer,
                                int warp, const Sums& sums) const {
    constexpr int kEach = kStagedRows / 2, kTogether = S::kSplitsDepth ? 2 * kWarpGroup : kWarpGroup;
    const int lane = ptx::lane(), team = S::kSplitsDepth ? 0 : consumer;
    Staged* const both = &ptx::local<Staged>(ring.base + S::kBuffersAt);
    const auto barrier = [&]() ONEDNN_OPS_INLINE_LAMBDA { ptx::sync_named(kConsumerBarriers + team, kTogether); };
    const auto place = [&](Staged& staged, int i) ONEDNN_OPS_INLINE_LAMBDA -> float& {
      return staged.at[i / 4 * 8 + lane % 4 * 2 + i % 2][16 * warp + column_of<BDenseK>(lane, i / 2 % 2)];
    };
#pragma nounroll
    for (int first_row = 0; first_row < tile.rows; first_row += kStagedRows) {
      // Registers cannot be indexed, so each part has a branch of its own.
#pragma unroll
      for (int part = 0; part < S::kRows / kStagedRows; ++part) {
        if (part * kStagedRows != first_row) continue;
#pragma unroll
        for (int i = 0; i < kEach; ++i) place(both[consumer], i) = ptx::copy(sums[part * kEach + i]);
      }
      if constexpr (S::kSplitsDepth) {
        barrier();
#pragma unroll
        for (int i = 0; i < kEach; ++i)
          if (consumer == 0) place(both[0], i) += place(both[1], i);
      }
      const int id = (consumer - team) * kWarpGroup + 32 * warp + lane;
      both[team].finish(params.p, tile, first_row, team * kLine, id, kTogether, barrier);
    }
  }
};

}  // namespace onednn_ops::gpu::hopper
