// The Hopper GEMV, for a packed b that is dense along k and up to 10 mean rows a group (32 where
// packed.hpp would leave half the GPU idle). It is bound by the instructions spent on each weight.
// Weights go straight from global memory to registers, as the first operand of mma. Both operands
// are then in registers, so k may come in any order: lane 4 g + t takes 16 consecutive bytes of
// columns g, g + 8, g + 16 and g + 24. The warps split k, and their accumulators are added in a
// fixed order.
#pragma once
#include <sycl/sycl.hpp>

#include "sycl/gemm/common/schedule.hpp"
#include "sycl/gemm/hopper/block_bits.hpp"
#include "sycl/gemm/hopper/dequantize.hpp"
#include "sycl/gemm/hopper/gemv_stores.hpp"
#include "sycl/local_memory.hpp"

namespace onednn_ops::gpu::hopper {

template <int32_t Type>
struct GemvKernel {
  using S = Gemv;
  static constexpr int kEach = S::kCols / 8;  // a lane's columns
  using Accumulators = float[kEach / 2][4];
  using Words = Vector<uint32_t, 4>;
  using Stores = GemvStores<Type>;
  using Staged = typename Stores::Staged[S::kMaxWarps];
  GemvParams params;

  [[intel::max_work_group_size(1, 1, 32 * S::kMaxWarps), intel::min_work_groups_per_cu(2)]] void
  operator()(sycl::nd_item<1> item) const {
    Staged& staged = local_memory<Staged>(item);
    if (!params.starts_early) ptx::follow_earlier_kernel();
    const Tiling<int32_t> tiling{S::kRows, S::kCols >> params.paired};
    TileCursor<int32_t> cursor(params.p, tiling, item.get_sub_group());
    Tile<int32_t> tile;
    for (int place = item.get_group(0); place < params.max_tiles && cursor.find(place, tile);
         place += item.get_group_range(0)) {
      const auto solve = [&](const Tile<int32_t>& pass) ONEDNN_OPS_INLINE_LAMBDA {
        ptx::parameters_anew<GemvKernel>().solve(item, pass, staged);
      };
      for_each_pass(params.p, tile, solve, params.paired);
    }
    ptx::follow_earlier_kernel();  // where there was no tile
  }

  ONEDNN_OPS_INLINE void solve(sycl::nd_item<1> item, const Tile<int32_t>& tile,
                               Staged& staged) const {
    ColumnTerms terms;
    if (params.fused_store)
      terms.load(params.p, tile, tile.col + GemvColumn(params, tile, ptx::lane()).offset);
    ptx::follow_earlier_kernel();
    Accumulators acc = {};
    if (tile.k_size)
      with_dequantizer<Type, true, false>(params.p, [&](auto dequantizer) ONEDNN_OPS_INLINE_LAMBDA {
        ptx::parameters_anew<GemvKernel>().multiply(tile, ptx::uniform(ptx::warp()),
                                                    item.get_local_range(0) / 32, ptx::lane(),
                                                    dequantizer, acc);
      });
    const GemvParams anew = ptx::parameters_anew<GemvParams>();
    const Stores store{anew, tile, staged, item};
#pragma unroll
    for (int i = 0; i < 2 * kEach; ++i)
      staged[store.warp].at[store.lane % 4 * 2 + i % 2][store.lane / 4 + i / 2 * 8] =
          acc[i / 4][i % 4];
    sycl::group_barrier(item.get_group());
    if (anew.fused_store)
      store.fused(terms);
    else
      store.finished();
  }

  template <class Dequantizer>
  ONEDNN_OPS_INLINE void multiply(Tile<int32_t> tile, int warp, int warps, int lane,
                                  Dequantizer dequantizer, Accumulators& acc) const {
    const Gemm& p = params.p;
    // Otherwise every dequantizer's addresses would be worked out ahead of the choice among them.
    ptx::pin(tile.group), ptx::pin(tile.row), ptx::pin(tile.rows), ptx::pin(tile.col),
        ptx::pin(tile.cols), ptx::pin(tile.k_size);
    constexpr int kVector = 128 / Dequantizer::kBits, kParts = Dequantizer::kScalesInVector;
    const int step = 4 * kVector * warps;
    BlockBits<kEach * kParts> scale_bits{p.b_scaling.scale};
    BlockBits<kEach> zero_point_bits{p.b_scaling.zero_point};
    // Past the tile's edge, its last row is read again.
    const char* const b = static_cast<const char*>(p.b.data) +
                          offset_of(p.b, tile.group, 0, tile.col) / (8 / Dequantizer::kBits);
    const uint16_t* const a =
        static_cast<const uint16_t*>(p.a.data) +
        offset_of(p.a, tile.group, row_of_a(p, tile.row + min(lane / 4, tile.rows - 1)), 0);
    uint32_t starts[kEach], scale_starts[kEach], zero_point_starts[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int col = GemvColumn(params, tile, lane / 4 + 8 * i).offset;
      starts[i] = col * uint32_t(p.b.col_stride) / (8 / Dequantizer::kBits);
      if (Dequantizer::kScaled) scale_starts[i] = scale_bits.start_of(tile.group, tile.col + col);
      if (Dequantizer::kHasZeroPoint)
        zero_point_starts[i] = zero_point_bits.start_of(tile.group, tile.col + col);
    }

    Words next[kEach];
    const auto load = [&](int wanted) ONEDNN_OPS_INLINE_LAMBDA {
      const uint32_t k = min(wanted, tile.k_size - kVector);
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        ptx::stream_4(b + (starts[i] + k / (8 / Dequantizer::kBits)), wanted < tile.k_size,
                      next[i].elements);
      const auto from = [&](const uint32_t (&columns)[kEach]) ONEDNN_OPS_INLINE_LAMBDA {
        return [&](int i, uint32_t& start, uint32_t& at) ONEDNN_OPS_INLINE_LAMBDA {
          start = columns[i % kEach], at = k + i / kEach * (kVector / 2);
        };
      };
      if (Dequantizer::kScaled) scale_bits.load(from(scale_starts));
      if (Dequantizer::kHasZeroPoint) zero_point_bits.load(from(zero_point_starts));
    };

    const int own = lane % 4 * kVector;
    load(4 * kVector * warp + own);
#pragma nounroll
    for (int done = 4 * kVector * warp; done < tile.k_size; done += step) {
      Vector<uint32_t, kVector / 2> inputs = {};
      if (done + own < tile.k_size) inputs.read(a + done + own);
      float scales[kEach * kParts] = {}, zero_points[kEach] = {};
      if (Dequantizer::kScaled) scale_bits.widen_to(scales, 1);
      if (Dequantizer::kHasZeroPoint) zero_point_bits.widen_to(zero_points, 0);
#pragma unroll
      for (float& scale : scales) scale = dequantizer.scale_entry(scale);
#pragma unroll
      for (float& zero_point : zero_points) zero_point = dequantizer.zero_point_entry(zero_point);
      Words words[kEach];
      __builtin_memcpy(words, next, sizeof(words));
      if (done + step < tile.k_size) load(done + step + own);

      constexpr int kPairsInWord = kVector / 8;
#pragma unroll
      for (int first = 0; first < kVector / 2; first += 2) {
        uint32_t weights[kEach / 2][4], pairs[2];
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          const int word = (first + j) / kPairsInWord, index = (first + j) % kPairsInWord;
          // The two of a 4-bit pair lie 4 apart along k.
          const uint32_t* const x = inputs.elements + word * kPairsInWord;
          pairs[j] = kVector == 16 ? x[index]
                                   : ptx::pick_halves(x[index / 2], x[kPairsInWord / 2 + index / 2],
                                                      index % 2);
#pragma unroll
          for (int i = 0; i < kEach; ++i)
            weights[i / 2][2 * j + i % 2] =
                dequantizer.pair(words[i].elements[word], index * (kVector == 16 ? 16 : 4),
                                 scales[word * kParts / 4 * kEach + i], zero_points[i]);
        }
#pragma unroll
        for (int i = 0; i < kEach / 2; ++i) ptx::multiply_16x8<Type>(acc[i], weights[i], pairs);
      }
    }
  }
};

}  // namespace onednn_ops::gpu::hopper
