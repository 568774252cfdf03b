// The warps that fill the ring: one by TMA, and two more that gather a's rows, which TMA cannot.
#pragma once
#include <sycl/sycl.hpp>

#include "sycl/gemm/hopper/claims.hpp"
#include "sycl/gemm/hopper/ring.hpp"

namespace onednn_ops::gpu::hopper {

inline constexpr int kGatherers = 64;

// Sets up the ring in the work-group's local memory. `arrivals` make a stage full.
template <class S>
ONEDNN_OPS_INLINE Ring<S> open_ring(const Params& params, sycl::nd_item<1> item, int arrivals) {
  namespace syclex = sycl::ext::oneapi::experimental;
  const auto scratch = syclex::static_address_cast<sycl::access::address_space::local_space>(
      static_cast<char*>(syclex::get_work_group_scratch_memory()));
  const uint32_t start = reinterpret_cast<std::uintptr_t>(scratch.get_decorated());
  const Ring<S> ring{sycl::select_from_group(item.get_sub_group(), (start + 1023) & ~1023u, 0)};
  const int id = item.get_local_id(0);
  if (id < S::kStages) {
    const Ring<S> own{ring.base, uint32_t(id)};
    ptx::barrier_init(own.full(), arrivals);
    ptx::barrier_init(own.empty(), 4 * S::kConsumers * S::kCluster);
    ptx::fence_async();
  } else if (id == 32) {
    if (!params.p.a_rows) ptx::prefetch_map(ptx::parameters() + offsetof(Params, a_map));
    ptx::prefetch_map(ptx::parameters() + offsetof(Params, b_map));
  }
  if constexpr (S::kCluster > 1) {
    if (id < ring.kNotes) ptx::local<uint64_t>(ring.note(id)) = 0;
    ptx::sync_cluster();
  } else {
    sycl::group_barrier(item.get_group());
  }
  return ring;
}

// `side` is a row of a, or a column of b.
template <int Cluster = 1>
ONEDNN_OPS_INLINE void load_box(uint32_t to, size_t map, bool dense_k, int k, int side, int plane,
                                uint32_t barrier) {
  ptx::tma_load<Cluster>(to, ptx::parameters() + map,
                         {dense_k ? k : side, dense_k ? side : k, plane}, barrier);
}

// Boxes wholly outside the tile are left out: TMA is slow to fill what is out of bounds. The others
// run on into the next group, whose rows only give accumulators that are never stored.
template <class S>
ONEDNN_OPS_INLINE int count_a_boxes(const Params& params, const Tile<int32_t>& tile) {
  return params.p.a_rows ? 0 : ceil_div(tile.rows, S::kBoxRows);
}

// The loading warp's work. `load_b(ring, tile, k, a's bytes)` tells the stage's barrier what to
// expect in all, and loads b's part.
template <class S, bool ADenseK, class LoadB>
ONEDNN_OPS_INLINE void feed_ring(const Params& params, sycl::nd_item<1> item, Ring<S> ring,
                                 LoadB load_b) {
  constexpr int kBoxBytes = S::kBoxRows * kLineBytes;
  static_assert(S::kCluster == 1 || S::kCluster * S::kBoxRows == S::kRows);
  bool early = S::kStartsEarly && params.starts_early;
  if (!early) ptx::wait_for_earlier_kernel();

  const auto feed = [&](const Tile<int32_t>& tile) ONEDNN_OPS_INLINE_LAMBDA {
    const bool elected = ptx::elect();
    if (elected) {
      ring.wait_empty();
      ring.tile() = tile;
    }
    if (ADenseK && params.p.a_rows) ptx::sync_named(kGatherBarrier, 32 + kGatherers);
    if (elected) {
      const int boxes = count_a_boxes<S>(params, tile), a_bytes = S::kLayers * boxes * kBoxBytes;
      int ahead = 0;  // how much of k has its b on the way
      if (tile.k_size == 0) {
        ptx::arrive(ring.full());
        ring.advance();
      } else if (early) {
#pragma nounroll
        for (Ring<S> next = ring; ahead < min(tile.k_size, S::kStages * S::kStep);
             ahead += S::kStep, next.advance()) {
          next.wait_empty();
          load_b(next, tile, tile.k + ahead, a_bytes);
        }
        ptx::wait_for_earlier_kernel();
        early = false;
      }
#pragma nounroll
      for (int done = 0; done < tile.k_size; done += S::kStep, ring.advance()) {
        if (done >= ahead) {
          ring.wait_empty();
          load_b(ring, tile, tile.k + done, a_bytes);
        }
#pragma unroll
        for (int layer = 0; layer < S::kLayers; ++layer)
#pragma unroll
          for (int box = 0; box < S::kRows / S::kBoxRows; ++box)
            if (box < boxes && (S::kCluster == 1 || box == ptx::rank()))
              load_box<S::kCluster>(ring.a(layer) + box * kBoxBytes, offsetof(Params, a_map),
                                    ADenseK, tile.k + done + layer * kLine,
                                    tile.row + box * S::kBoxRows, plane_of(params.p.a, tile),
                                    ring.full());
      }
    }
    ptx::sync_warp();
  };
  for_each_claimed_tile<S, !ADenseK>(params, item, ring,
                                     [&](const Tile<int32_t>& tile) ONEDNN_OPS_INLINE_LAMBDA {
                                       for_each_pass(params.p, tile, feed, params.paired);
                                     });
  feed({});
}

// Eight work-items copy a line, 16 bytes each, to where TMA's swizzle would put them.
// As in CUTLASS, the barrier alone orders these copies before wgmma's reads.
template <class S>
ONEDNN_OPS_INLINE void gather_rows(const Gemm& p, Ring<S> ring, int warp) {
  constexpr int kAtOnce = kGatherers / 8, kEach = S::kRows / kAtOnce;
  const int lane = ptx::lane(), line = 4 * warp + lane / 8, first = lane % 8 * 8;
  const uint32_t place = line * kLineBytes + (lane % 8 ^ line) * 16;
  for (int rows = 1; rows > 0;) {
    ptx::sync_named(kGatherBarrier, 32 + kGatherers);
    const int row = ring.tile().row, k_size = ring.tile().k_size;
    rows = ring.tile().rows;
    // A copy holds its address register for a while, so one made in a temporary stalls the next.
    const uint16_t* from[kEach] = {};
    if (k_size) {
#pragma unroll
      for (int i = 0; i < kEach; ++i)  // past the tile's end, its last row is copied again
        from[i] = static_cast<const uint16_t*>(p.a.data) + first +
                  p.a_rows[row + min(line + i * kAtOnce, rows - 1)] * p.a.row_stride;
    }
    int left = k_size;
#pragma nounroll
    do {
      ring.wait_empty();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (k_size == 0 || half * S::kRows / 2 >= rows) continue;
#pragma unroll
        for (int layer = 0; layer < S::kLayers; ++layer)
#pragma unroll
          for (int i = half * kEach / 2; i < (half + 1) * kEach / 2; ++i)
            ptx::copy_16(ring.a(layer) + place + i * kAtOnce * kLineBytes, from[i] + layer * kLine,
                         layer * kLine + first >= left);
      }
      ptx::arrive_after_copies(ring.full());
      ring.advance();
#pragma unroll
      for (const uint16_t*& address : from) ptx::pin(address += S::kStep);
    } while ((left -= S::kStep) > 0);
  }
  ptx::wait_for_copies();
}

}  // namespace onednn_ops::gpu::hopper
