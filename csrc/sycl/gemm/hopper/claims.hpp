// Which tiles a work-group takes. The members of a cluster take whole tiles, side by side.
#pragma once
#include <sycl/sycl.hpp>

#include "sycl/gemm/common/schedule.hpp"
#include "sycl/gemm/hopper/ring.hpp"

namespace onednn_ops::gpu::hopper {

// Zeroes the tile counter. Unlike cuMemset, a kernel lets the launches around it overlap.
struct ZeroKernel {
  int32_t* counter;
  void operator()(sycl::nd_item<1>) const { *counter = 0; }
};

// Gives both members of a cluster the first one's claim. `turn` counts the claims from 1.
template <class S>
ONEDNN_OPS_INLINE int32_t share_claim(const Ring<S>& ring, uint32_t turn, int32_t claim) {
  uint64_t note = uint64_t{turn} << 32 | claim;
  if (ptx::rank() == 0) {
    ptx::store_64_bits_at(ptx::address_in(1, ring.note(turn)), note);
  } else {
    do note = ptx::poll_64_bits(ring.note(turn));
    while (note >> 32 != turn);
  }
  return note;
}

// Only an estimate where the ends decrease.
ONEDNN_OPS_INLINE int32_t longest_group(const Gemm& p, sycl::sub_group lanes) {
  int32_t longest = 0;
#pragma unroll 4
  for (int group = ptx::lane(); group < p.groups.count; group += 32) {
    const int32_t begin = group ? stored_end(p.groups, group - 1, p.k) : 0;
    longest = max<int32_t>(longest, stored_end(p.groups, group, p.k) - begin);
  }
  return sycl::reduce_over_group(lanes, longest, sycl::maximum<int32_t>());
}

// For the loading warp. With a counter, which starts at zero, work-groups claim their tiles as they
// go, which evens out tiles of unequal cost. Where the groups may divide k, a tile costs as much as
// its group is long, so the long groups go first.
template <class S, bool MayDivideK, class Body>
ONEDNN_OPS_INLINE void for_each_claimed_tile(const Params& params, sycl::nd_item<1> item,
                                             const Ring<S>& ring, Body body) {
  using Counter = sycl::atomic_ref<int32_t, sycl::memory_order::relaxed, sycl::memory_scope::device,
                                   sycl::access::address_space::global_space>;
  const sycl::sub_group lanes = item.get_sub_group();
  const int rank = S::kCluster > 1 ? ptx::rank() : 0;
  const bool claims = params.tile_counter && lanes.leader();
  const int32_t longest = MayDivideK && params.long_from ? longest_group(params.p, lanes) : -1;
  Span<int32_t> lengths{longest >= params.long_from ? params.long_from : 0, INT32_MAX};
  int32_t place = item.get_group(0) / S::kCluster, earlier_tiles = 0;
  uint32_t turn = 0;
#pragma nounroll
  while (true) {
    const bool halved = MayDivideK && lengths.begin > 0 && longest >= params.halved_from;
    const int cols = S::kCols >> (params.paired || halved);
    TileCursor<int32_t> cursor(params.p, {S::kRows, cols * S::kCluster, params.band}, lanes);
    if (MayDivideK) cursor.keep_to(lengths);
    for (Tile<int32_t> tile; cursor.find(place - earlier_tiles, tile);) {
      // Claiming ahead hides the wait, but behind a long tile it keeps one from idle work-groups.
      const bool ahead = tile.k_size <= 8 * kLine;
      if (claims && rank == 0 && ahead) place = Counter(*params.tile_counter).fetch_add(1);
      if (S::kCluster > 1) tile.col += rank * cols, tile.cols = cols;
      body(tile);
      if (claims && rank == 0 && !ahead) place = Counter(*params.tile_counter).fetch_add(1);
      if (S::kCluster > 1 && claims) place = share_claim(ring, ++turn, place);
      place = sycl::select_from_group(lanes, place, 0) + item.get_group_range(0) / S::kCluster;
    }
    if (!MayDivideK || lengths.begin == 0) return;
    lengths = {0, lengths.begin}, earlier_tiles = cursor.tiles();
  }
}

}  // namespace onednn_ops::gpu::hopper
