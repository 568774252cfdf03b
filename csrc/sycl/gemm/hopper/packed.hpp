// The Hopper GEMM for low precision: 16-bit rows of a, by a b that stays packed in local memory.
// wgmma can take its first operand from registers, so this works out the transposed GEMM. Each
// weight is dequantized once for all of a tile's rows, while the other consumer multiplies.
#pragma once
#include <sycl/sycl.hpp>

#include "sycl/gemm/hopper/dequantize.hpp"
#include "sycl/gemm/hopper/packed_stores.hpp"
#include "sycl/gemm/hopper/producers.hpp"
#include "sycl/gemm/hopper/wgmma.hpp"

namespace onednn_ops::gpu::hopper {

template <int32_t Type, bool BDenseK>
struct PackedKernel {
  using S = Packed;
  using Accumulators = float[S::kRows / 2];
  static constexpr int kHalf = kSlices / 2;
  using Fragments = uint32_t[kHalf][4];
  using Stores = PackedStores<Type, BDenseK>;
  Params params;

  [[intel::max_work_group_size(1, 1, S::kWorkItems),
    intel::min_work_groups_per_cu(S::kPerComputeUnit)]] void
  operator()(sycl::nd_item<1> item) const {
    const Ring<S> ring = open_ring<S>(params, item, 1);
    const int warp = ptx::uniform(item.get_local_id(0) / 32);
    if (warp >= 4 * S::kConsumers) {
      ptx::give_up_registers<40>();
      if (warp == 4 * S::kConsumers)
        feed_ring<S, true>(params, item, ring, [&](auto... arguments) ONEDNN_OPS_INLINE_LAMBDA {
          load_b(arguments...);
        });
    } else {
      ptx::take_registers<232>();
      ptx::follow_earlier_kernel();
      consume(ring, warp / 4);
    }
  }

  // The tensor map counts bytes.
  ONEDNN_OPS_INLINE void load_b(const Ring<S>& ring, const Tile<int32_t>& tile, int k,
                                int a_bytes) const {
    const int bits = bits_of(params.p.b.type), pieces = count_pieces(params, tile.cols);
    const auto along = [&](bool dense, int index) { return dense ? index / 8 * bits : index; };
    ptx::arrive_expecting(ring.full(), a_bytes + pieces * kLine * kLine / 8 * bits);
#pragma unroll
    for (int piece = 0; piece < S::kPieces; ++piece)
      if (piece < pieces)
        load_box(ring.b() + piece * kBlockBytes, offsetof(Params, b_map), BDenseK,
                 along(BDenseK, k), along(!BDenseK, Piece(params, tile, piece).col),
                 plane_of(params.p.b, tile), ring.full());
  }

  ONEDNN_OPS_INLINE void consume(Ring<S> ring, int consumer) const {
    while (true) {
      ring.wait_full();
      const Tile<int32_t> tile = ring.tile();
      const int rows = ptx::uniform(tile.rows), k_size = ptx::uniform(tile.k_size);
      if (rows == 0) break;

      typename Stores::Terms terms;
      if (params.fused_store) Stores{ptx::parameters_anew<Params>(), tile, 0, consumer}.load(terms);
      Accumulators acc = {};
      if (k_size == 0 || consumer >= count_pieces(params, ptx::uniform(tile.cols)))
        ring.skip(k_size);
      else
        with_dequantizer<Type, BDenseK, true>(
            params.p, [&](auto dequantizer) ONEDNN_OPS_INLINE_LAMBDA {
              const int warp = ptx::warp() % 4;
              if (BDenseK && rows <= S::kRows / 4)
                multiply<S::kRows / 4>(ring, tile, k_size, consumer, warp, dequantizer, acc);
              else if (BDenseK && rows <= S::kRows / 2)
                multiply<S::kRows / 2>(ring, tile, k_size, consumer, warp, dequantizer, acc);
              else
                multiply<S::kRows>(ring, tile, k_size, consumer, warp, dequantizer, acc);
            });

      const Params anew = ptx::parameters_anew<Params>();
      const Stores store{anew, tile, ring.base + S::kBuffersAt, consumer};
      if (params.fused_store)
        store.fused(acc, terms);
      else
        store.finished(acc);
    }
  }

  template <int Rows, class Dequantizer>
  ONEDNN_OPS_INLINE void multiply(Ring<S>& ring, const Tile<int32_t>& tile, int k_size,
                                  int consumer, int warp, Dequantizer dequantizer,
                                  Accumulators& acc) const {
    const Gemm& p = params.p;
    const int lane = ptx::lane(), col = Piece(params, tile, consumer).col + 16 * warp;
    const uint32_t table = ring.base + S::kBuffersAt + (4 * consumer + warp) * kTableBytes;
    BlockValues<BDenseK, Dequantizer::kScalesInVector> scales(p.b_scaling.scale, p, tile.group, col,
                                                              table);
    BlockValues<BDenseK, 1> zero_points(p.b_scaling.zero_point, p, tile.group, col,
                                        table + kTableBytes / 2);
    const auto load_values = [&](int done) ONEDNN_OPS_INLINE_LAMBDA {
      if (Dequantizer::kScaled) scales.load(done, k_size - 1);
      if (Dequantizer::kHasZeroPoint) zero_points.load(done, k_size - 1);
    };
    // Fills the table with the steps from `done` on, and starts to load the next ones.
    const auto refill = [&](int done) ONEDNN_OPS_INLINE_LAMBDA {
      if (!Dequantizer::kScaled) return;
      ptx::sync_warp();
      scales.publish(
          1, [&](float value) ONEDNN_OPS_INLINE_LAMBDA { return dequantizer.scale_entry(value); });
      if (Dequantizer::kHasZeroPoint)
        zero_points.publish(0, [&](float value) ONEDNN_OPS_INLINE_LAMBDA {
          return dequantizer.zero_point_entry(value);
        });
      ptx::sync_warp();
      load_values(done + kTableSteps * S::kStep);
    };
    load_values(0);
    refill(0);

    __builtin_assume(k_size > 0);
#pragma nounroll
    for (int done = 0; done < k_size; done += S::kStep, ring.advance()) {
      const int step = unsigned(done) / S::kStep % kTableSteps;
      float scale[kPairs] = {}, zero_point[kPairs] = {};
      if (Dequantizer::kScaled) scales.read(step, lane, scale);
      if (Dequantizer::kHasZeroPoint) zero_points.read(step, lane, zero_point);
      ring.wait_full();
      // The second half of a step is dequantized while the first is multiplied.
#pragma unroll
      for (int first = 0; first < kSlices; first += kHalf) {
        Fragments fragments;
        dequantize(ring.b() + consumer * kBlockBytes, warp, lane, 4 * first, dequantizer, scale,
                   zero_point, fragments);
        wgmma::pin(fragments);
        wgmma::begin();
#pragma unroll
        for (int slice = 0; slice < kHalf; ++slice)
          wgmma::multiply<Rows, Type>(acc, fragments[slice], {ring.a()}, first + slice);
        wgmma::commit();
      }
      if (step == kTableSteps - 1) refill(done + S::kStep);
      // With operands in use at the end of a turn, ptxas would serialise every wgmma, or overwrite
      // them.
      wgmma::wait<0>();
      wgmma::pin(acc);
      ring.release(ring.empty(), lane);
    }
  }

  // The place of an element of a line, in TMA's swizzle. It is linear in the bits of both.
  template <int Bits>
  ONEDNN_OPS_INLINE static constexpr uint32_t swizzled(uint32_t line, uint32_t element) {
    const uint32_t offset = (line * kLine + element) * Bits / 8;
    return offset ^ (offset >> 7 & (Bits / 2 - 1)) << 4;
  }

  // The lane's pairs from `first` on, of the block at a local address.
  template <class Dequantizer>
  ONEDNN_OPS_INLINE static void dequantize(uint32_t block, int warp, int lane, int first,
                                           Dequantizer dequantizer, const float (&scales)[kPairs],
                                           const float (&zero_points)[kPairs],
                                           Fragments& fragments) {
    constexpr int kBits = Dequantizer::kBits;
    const uint32_t col = 16 * warp + column_of<BDenseK>(lane, 0), k = lane % 4 * 2;
    const uint32_t start = block + (BDenseK ? swizzled<kBits>(col, k) : swizzled<kBits>(k, col));
    uint32_t pairs[4 * kHalf];
#pragma unroll
    for (int i = first; i < first + 4 * kHalf; ++i) {
      const uint32_t place =
          BDenseK ? swizzled<kBits>(i % 2 * 8, i / 2 * 8) : swizzled<kBits>(i / 2 * 8 + i % 2, 0);
      const uint32_t bits = ptx::load_local<2 * kBits>((start ^ (place & 0x70)) + (place & ~0x70));
      pairs[i - first] =
          dequantizer.pair(kBits == 4 ? bits * 0x1001 : bits, 0, scales[i], zero_points[i]);
    }
    // wgmma's pairs lie along k.
#pragma unroll
    for (int i = 0; i < 4 * kHalf; ++i)
      fragments[i / 4][i % 4] =
          BDenseK ? pairs[i] : ptx::pick_halves(pairs[i & ~1], pairs[i | 1], i % 2);
  }
};

}  // namespace onednn_ops::gpu::hopper
