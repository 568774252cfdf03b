// The Hopper GEMM, for bf16 and fp16 operands whose lines are aligned to 16 bytes. It can gather
// the rows of a in its loads. A persistent work-group's producer warps find tiles and fill a ring
// of stages. Each consumer warp group multiplies 64 rows by wgmma, and each of its warps stores its
// own 16.
#pragma once
#include <sycl/sycl.hpp>

#include "sycl/gemm/hopper/producers.hpp"
#include "sycl/gemm/hopper/stores.hpp"
#include "sycl/gemm/hopper/wgmma.hpp"

namespace onednn_ops::gpu::hopper {

template <class S, int32_t Type, bool ADenseK, bool BDenseK>
struct GemmKernel {
  using Accumulators = float[S::kCols / 2];
  Params params;

  [[intel::max_work_group_size(1, 1, S::kWorkItems),
    intel::min_work_groups_per_cu(S::kPerComputeUnit)]] void
  operator()(sycl::nd_item<1> item) const {
    const bool gathers = ADenseK && S::kCluster == 1 && params.p.a_rows;
    const Ring<S> ring = open_ring<S>(params, item, gathers ? 1 + kGatherers : 1);
    const int warp = ptx::uniform(item.get_local_id(0) / 32);
    if (warp > 0) ptx::follow_earlier_kernel();

    if (warp < 4) {
      if constexpr (S::kConsumers > 1) ptx::give_up_registers<56>();
      if (warp == 0)
        feed_ring<S, ADenseK>(params, item, ring, [&](auto... arguments) ONEDNN_OPS_INLINE_LAMBDA {
          load_b(arguments...);
        });
      if (warp >= 2 && gathers) gather_rows(params.p, ring, warp - 2);
    } else {
      if constexpr (S::kConsumers > 1) ptx::take_registers<224>();
      consume(ring, warp - 4, item.get_local_id(0) & 31);
    }
  }

  ONEDNN_OPS_INLINE void load_b(const Ring<S>& ring, const Tile<int32_t>& tile, int k,
                                int a_bytes) const {
    const int boxes = count_pieces(params, tile.cols);
    ptx::arrive_expecting(ring.full(), a_bytes + S::kLayers * boxes * kBlockBytes);
#pragma unroll
    for (int layer = 0; layer < S::kLayers; ++layer)
#pragma unroll
      for (int box = 0; box < S::kPieces; ++box)
        if (box == 0 || box < boxes)
          load_box(ring.b(layer) + box * kBlockBytes, offsetof(Params, b_map), BDenseK,
                   k + layer * kLine, Piece(params, tile, box).col, plane_of(params.p.b, tile),
                   ring.full());
  }

  ONEDNN_OPS_INLINE void consume(Ring<S> ring, int warp, int lane) const {
    const int consumer = warp / 4, first_row = warp * kWarpRows;
    const uint32_t buffer = ring.base + S::kBuffersAt + warp * kWarpBufferBytes;
    using ptx::uniform;
    Accumulators acc = {};
    while (true) {
      ring.wait_full();
      const Tile<int32_t> tile = ring.tile();
      const int rows = uniform(tile.rows), k_size = uniform(tile.k_size);
      if (rows == 0) break;

      if (k_size == 0 || rows <= consumer * kWarpGroupRows) {
        ring.skip(k_size);
#pragma unroll
        for (float& sum : acc) sum = 0;
      } else if (S::kCols > 128 && count_pieces(params, uniform(tile.cols)) <= S::kPieces / 2) {
        multiply<max(S::kCols / 2, 64)>(ring, k_size, warp, lane, acc);
      } else {
        multiply<S::kCols>(ring, k_size, warp, lane, acc);
      }

      if (first_row >= rows) continue;
      const Stores<S, Type> store{params, tile, first_row, ptx::lane(), buffer};
      // TMA stops at the tensor's edge, but not at a group's.
      if (params.plain_store && (first_row + kWarpRows <= rows || params.p.ragged != kRaggedRows))
        store.plain(acc);
      else if (ADenseK && params.fused_store)
        store.fused(acc);
      else
        store.finished(acc);
    }
    if (lane == 0) ptx::tma_store_wait<0>();
    // The other member may still release stages here.
    if constexpr (S::kCluster > 1) ptx::sync_cluster();
  }

  // Where the groups divide k, a stage's last lines are the next group's, and may even be NaN.
  // Each consumer zeroes all that it will read, so that neither waits for the other.
  ONEDNN_OPS_INLINE static void zero_lines(const Ring<S>& ring, int begin, int warp, int lane) {
    const int consumer = warp / 4, id = warp % 4 * 32 + lane;
    for (int at = begin * kLineBytes + id * 16; at < kBlockBytes; at += kWarpGroup * 16) {
      ptx::store_16_zero_bytes(ring.a() + consumer * kBlockBytes + at);
#pragma unroll
      for (int block = 0; block < S::kPieces; ++block)
        ptx::store_16_zero_bytes(ring.b() + block * kBlockBytes + at);
    }
    ptx::fence_async();
    ptx::sync_named(kConsumerBarriers + consumer, kWarpGroup);
  }

  template <int Cols>
  ONEDNN_OPS_INLINE static void multiply(Ring<S>& ring, int k_size, int warp, int lane,
                                         Accumulators& acc) {
    uint32_t previous_empty = 0;
    wgmma::pin(acc);
    // A path around the loop would copy the accumulators, and ptxas would then serialise every
    // wgmma.
    __builtin_assume(k_size > 0);
#pragma nounroll
    for (int done = 0; done < k_size; done += S::kStep, ring.advance()) {
      ring.wait_full();
      if (!ADenseK && !BDenseK && k_size - done < kLine)
        zero_lines(ring, k_size - done, warp, lane);
      wgmma::begin();
#pragma unroll
      for (int layer = 0; layer < S::kLayers; ++layer) {
        const wgmma::Operand<ADenseK> a{ring.a(layer) + warp / 4 * kBlockBytes};
        const wgmma::Operand<BDenseK> b{ring.b(layer)};
#pragma unroll
        for (int slice = 0; slice < kLine / 16; ++slice)
          wgmma::multiply<Cols, Type>(acc, a, b, slice, done > 0 || layer > 0 || slice > 0);
      }
      wgmma::commit();
      wgmma::wait<1>();  // the step before is done, so its stage is free
      if (done > 0) ring.release(previous_empty, lane);
      previous_empty = ring.empty();
    }
    wgmma::wait<0>();
    wgmma::pin(acc);
    ring.release(previous_empty, lane);
  }
};

}  // namespace onednn_ops::gpu::hopper
