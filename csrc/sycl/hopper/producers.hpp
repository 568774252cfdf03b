// The warps that fill the ring: one by TMA, and two more that gather a's rows, which TMA cannot.
#pragma once
#include <sycl/sycl.hpp>

#include "sycl/hopper/ring.hpp"
#include "sycl/schedule.hpp"

namespace onednn_ops::gpu::hopper {

template <class S, bool ADenseK, bool BDenseK>
struct Producers {
  static constexpr int kGatherers = 64;
  const Params& params;
  const sycl::nd_item<1> item;

  ONEDNN_OPS_INLINE static bool gathers(const Params& params) { return ADenseK && params.p.a_rows; }

  // Every producer warp walks the same tiles, so only a lone one may claim them.
  template <class Feed>
  ONEDNN_OPS_INLINE void walk_tiles(Feed feed) const {
    const Tiling<int32_t> tiling{S::kRows, S::kCols >> params.paired, params.band};
    for_each_claimed_tile(params.p, tiling, item, params.tile_counter,
                          [&](const Tile<int32_t>& tile) ONEDNN_OPS_INLINE_LAMBDA {
                            for_each_pass(params.p, tile, feed, params.paired);
                          });
    feed({});
  }

  ONEDNN_OPS_INLINE void load(Ring<S> ring) const {
    walk_tiles([&](const Tile<int32_t>& tile) ONEDNN_OPS_INLINE_LAMBDA {
      if (ptx::elect()) {
        ring.wait_empty();
        ring.tile() = tile;
        if (tile.depth == 0) {
          ptx::arrive(ring.full());
          ring.advance();
        }
#pragma nounroll
        for (int done = 0; done < tile.depth; done += S::kStep, ring.advance()) {
          ring.wait_empty();
          load_stage(ring, tile, done);
        }
      }
      ptx::sync_warp();
    });
  }

  // Boxes run on into the next group. Its rows only give sums that are never stored.
  ONEDNN_OPS_INLINE void load_stage(const Ring<S>& ring, const Tile<int32_t>& tile,
                                    int done) const {
    const auto load = [&](uint32_t to, size_t map, const Matrix& matrix, bool dense_k, int layer,
                          int side) ONEDNN_OPS_INLINE_LAMBDA {
      const int k = tile.k + done + layer * kLine;
      ptx::tma_load(to, ptx::parameters() + map,
                    {dense_k ? k : side, dense_k ? side : k, plane_of(matrix, tile)}, ring.full());
    };
    constexpr int kABoxBytes = S::kConsumerRows * kLineBytes;
    // Boxes wholly outside the tile are left out: TMA is slow to fill what is out of bounds.
    const int a_boxes = gathers(params) ? 0 : ceil_div(tile.rows, S::kConsumerRows);
    const int b_boxes = count_pieces(params, tile.cols);
    ptx::arrive_expecting(ring.full(), S::kLayers * (a_boxes * kABoxBytes + b_boxes * kBlockBytes));
#pragma unroll
    for (int layer = 0; layer < S::kLayers; ++layer) {
#pragma unroll
      for (int box = 0; box < S::kPieces; ++box)
        if (box == 0 || box < b_boxes)
          load(ring.b(layer) + box * kBlockBytes, offsetof(Params, b_map), params.p.b, BDenseK,
               layer, Piece(params, tile, box).col);
#pragma unroll
      for (int box = 0; box < S::kConsumers; ++box)
        if (box < a_boxes)
          load(ring.a(layer) + box * kABoxBytes, offsetof(Params, a_map), params.p.a, ADenseK,
               layer, tile.row + box * S::kConsumerRows);
    }
  }

  // Eight work-items copy a line, 16 bytes each, to where TMA's swizzle would put them.
  // As in CUTLASS, the barrier alone orders these copies before wgmma's reads.
  ONEDNN_OPS_INLINE void gather(Ring<S> ring, int warp) const {
    constexpr int kAtOnce = kGatherers / 8, kEach = S::kRows / kAtOnce;
    constexpr int kBatchRows = S::kRows / 2;
    const Product& p = params.p;
    const uint32_t pitch = p.a.row_stride * 2;
    walk_tiles([&](const Tile<int32_t>& tile) ONEDNN_OPS_INLINE_LAMBDA {
      const int lane = ptx::lane(), line = 4 * warp + lane / 8, first = lane % 8 * 8;
      const uint32_t place = line * kLineBytes + (lane % 8 ^ line) * 16;
      uint32_t rows[kEach] = {};
      const int32_t* picked = p.a_rows + tile.row;
#pragma unroll
      for (int i = 0; i < kEach; ++i)  // past the tile's end, its last row is copied again
        if (tile.depth) rows[i] = picked[uint32_t(lesser(line + i * kAtOnce, tile.rows - 1))];
      int done = 0;
#pragma nounroll
      do {
        ring.wait_empty();
#pragma unroll
        for (int layer = 0; layer < S::kLayers; ++layer) {
          const int k = done + layer * kLine + first, bytes = 2 * clamp(tile.depth - k, 0, 8);
          const char* from = static_cast<const char*>(p.a.data) + (bytes ? 2 * k : 0);
#pragma unroll
          for (int i = 0; i < kEach; ++i)
            if (i * kAtOnce / kBatchRows * kBatchRows < tile.rows)
              ptx::copy_16(ring.a(layer) + place + i * kAtOnce * kLineBytes, from, rows[i], pitch,
                           bytes);
        }
        ptx::arrive_after_copies(ring.full());
        ring.advance();
      } while ((done += S::kStep) < tile.depth);
    });
    ptx::wait_for_copies();
  }
};

}  // namespace onednn_ops::gpu::hopper
