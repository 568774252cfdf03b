// Which tiles a work-group takes. The members of a cluster take whole tiles, side by side.
#pragma once
#include <sycl/sycl.hpp>

#include "sycl/hopper/ring.hpp"
#include "sycl/schedule.hpp"

namespace onednn_ops::gpu::hopper {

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

// For the loading warp. With a counter, which starts at zero, a work-group claims its next tile
// when it starts one, which evens out tiles of unequal cost.
template <class S, class Body>
ONEDNN_OPS_INLINE void for_each_claimed_tile(const Params& params, sycl::nd_item<1> item,
                                             const Ring<S>& ring, Body body) {
  using Counter = sycl::atomic_ref<int32_t, sycl::memory_order::relaxed, sycl::memory_scope::device,
                                   sycl::access::address_space::global_space>;
  const sycl::sub_group lanes = item.get_sub_group();
  const int rank = S::kCluster > 1 ? ptx::rank() : 0, cols = S::kCols >> params.paired;
  const bool claims = params.tile_counter && lanes.leader();
  TileCursor<int32_t> cursor(params.p, {S::kRows, cols * S::kCluster, params.band}, lanes);
  Tile<int32_t> tile;
  uint32_t turn = 0;
  for (int32_t place = item.get_group(0) / S::kCluster; cursor.find(place, tile);) {
    if (claims && rank == 0) place = Counter(*params.tile_counter).fetch_add(1);
    if (S::kCluster > 1) tile.col += rank * cols, tile.cols = cols;
    body(tile);
    if (S::kCluster > 1 && claims) place = share_claim(ring, ++turn, place);
    place = sycl::select_from_group(lanes, place, 0) + item.get_group_range(0) / S::kCluster;
  }
}

}  // namespace onednn_ops::gpu::hopper
