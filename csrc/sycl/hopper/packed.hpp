// The Hopper product for low precision: 16-bit rows of a, by a b that stays packed in local memory.
// wgmma can take its first operand from registers, so this works out the transposed product. Each
// weight is expanded once for all of a tile's rows, while the step before it is multiplied.
#pragma once
#include <sycl/sycl.hpp>

#include "sycl/hopper/expand.hpp"
#include "sycl/hopper/packed_stores.hpp"
#include "sycl/hopper/producers.hpp"
#include "sycl/hopper/wgmma.hpp"

namespace onednn_ops::gpu::hopper {

template <class S, int32_t Type, bool BDenseK>
struct PackedKernel {
  using Sums = float[S::kRows / 2];
  using Stores = PackedStores<S, Type, BDenseK>;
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
    const int bits = bits_of(params.p.b.type), pieces = count_pieces(params, tile.cols);
    const auto along = [&](bool dense, int index) { return dense ? index / 8 * bits : index; };
    ptx::arrive_expecting(ring.full(), a_bytes + S::kLayers * pieces * kLine * kLine / 8 * bits);
#pragma unroll
    for (int layer = 0; layer < S::kLayers; ++layer)
#pragma unroll
      for (int piece = 0; piece < S::kPieces; ++piece)
        if (piece < pieces)
          load_box(ring.b(layer) + piece * S::kBBytes, offsetof(Params, b_map), BDenseK,
                   along(BDenseK, k + layer * kLine), along(!BDenseK, Piece(params, tile, piece).col),
                   plane_of(params.p.b, tile), ring.full());
  }

  ONEDNN_OPS_INLINE void consume(Ring<S> ring, int consumer, int warp) const {
    while (true) {
      ring.wait_full();
      const Tile<int32_t> tile = ring.tile();
      const int rows = ptx::uniform(tile.rows), depth = ptx::uniform(tile.depth);
      if (rows == 0) break;

      Sums sums = {};
      if (depth == 0 || (!S::kSplitsDepth && consumer >= count_pieces(params, ptx::uniform(tile.cols))))
        ring.skip(depth);
      else
        with_expansion<Type, BDenseK, S::kMostBits>(params.p, [&](auto expansion) ONEDNN_OPS_INLINE_LAMBDA {
          multiply(ring, tile, rows, depth, consumer, warp, expansion, sums);
        });

      Stores::sync_consumers();  // the sums are staged where the tables were
      const Stores store{params, tile, &ptx::local<typename Stores::Staged>(ring.base + S::kBuffersAt), consumer, warp, ptx::lane()};
      if (!S::kSplitsDepth && params.fused_store)
        store.fused(sums);
      else
        store.finished(sums);
    }
  }

  template <class Expansion>
  ONEDNN_OPS_INLINE void multiply(Ring<S>& ring, const Tile<int32_t>& tile, int rows, int depth,
                                  int consumer, int warp, Expansion expansion, Sums& sums) const {
    const Product& p = params.p;
    const int lane = ptx::lane(), piece = S::kSplitsDepth ? 0 : consumer, layer = consumer - piece;
    const int col = Piece(params, tile, piece).col + 16 * warp;
    const uint32_t table = ring.base + S::kBuffersAt + (4 * consumer + warp) * kTableBytes;
    BlockValues<BDenseK> scales(p.b_scaling.scale, p, tile.group, col, table);
    BlockValues<BDenseK> zero_points(p.b_scaling.zero_point, p, tile.group, col, table + kTableBytes / 2);
    const auto load_values = [&](int done) ONEDNN_OPS_INLINE_LAMBDA {
      if (Expansion::kScaled) scales.load(done + layer * kLine, S::kStep, depth - 1);
      if (Expansion::kScaled && Expansion::kInteger) zero_points.load(done + layer * kLine, S::kStep, depth - 1);
    };
    load_values(0);

    Fragments fragments = {};
    uint32_t previous_empty = 0;
    wgmma::pin(sums);
    __builtin_assume(depth > 0);
#pragma nounroll
    for (int done = 0; done < depth; done += S::kStep, ring.advance()) {
      float scale[kPairs] = {}, zero_point[kPairs] = {};
      if constexpr (Expansion::kScaled) {
        const int step = unsigned(done) / S::kStep % kTableSteps;
        if (step == 0) {
          ptx::sync_warp();
          scales.publish(1, [&](float value) ONEDNN_OPS_INLINE_LAMBDA { return expansion.scale_entry(value); });
          if (Expansion::kInteger)
            zero_points.publish(0, [&](float value) ONEDNN_OPS_INLINE_LAMBDA { return expansion.zero_point_entry(value); });
          ptx::sync_warp();
          load_values(done + kTableSteps * S::kStep);
        }
        scales.read(step, lane, scale);
        if (Expansion::kInteger) zero_points.read(step, lane, zero_point);
      }
      ring.wait_full();
      Fragments next;
      expansion(ring.b(layer) + piece * S::kBBytes, warp, lane, scale, zero_point, next);

      wgmma::pin(next);
      wgmma::wait<0>();  // the step before is done with its stage and its fragments
      if (done > 0 && lane == 0) ptx::arrive(previous_empty);
      previous_empty = ring.empty();
      wgmma::replace(fragments, next);
      const auto issue = [&](auto height) ONEDNN_OPS_INLINE_LAMBDA {
        wgmma::begin();
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice)
          wgmma::multiply<height, Type>(sums, fragments[slice], {ring.a(layer)}, slice);
        wgmma::commit();
      };
      if (S::kRows > 128 && rows <= 128)
        issue(std::integral_constant<int, lesser(S::kRows, 128)>{});
      else
        issue(std::integral_constant<int, S::kRows>{});
    }
    wgmma::wait<0>();
    wgmma::pin(sums);
    if (lane == 0) ptx::arrive(previous_empty);
  }
};

}  // namespace onednn_ops::gpu::hopper
