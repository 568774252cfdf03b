// The persistent tile scheduler. It reads the groups' ends on the device, so the host never waits.
#pragma once
#include <sycl/sycl.hpp>

#include "common/tiles.hpp"

namespace onednn_ops::gpu {

// Finds tiles by their place in the whole GEMM's order; places must not decrease.
// A whole sub-group calls it together. Each lane holds one group of a window that slides forward,
// so G groups cost G / lanes steps. `Index` must hold every size and the number of tiles.
template <class Index>
class TileCursor {
 public:
  ONEDNN_OPS_INLINE TileCursor(const Gemm& p, Tiling<Index> tiling, sycl::sub_group lanes)
      : p_(p), tiling_(tiling), lanes_(lanes), first_group_(-width()) {
    if (p.ragged != kRaggedNone) next_end_ = stored_end(p.groups, lane(), ragged_size(p));
  }

  // Before the first `find`: passes over the groups whose length is not in [least, beyond).
  ONEDNN_OPS_INLINE void keep_to(Span<Index> lengths) { lengths_ = lengths, chooses_ = true; }

  // Once `find` has failed, the number of tiles that the groups of a ragged GEMM have.
  ONEDNN_OPS_INLINE Index tiles() const { return window_tiles_end_; }

  // False past the last tile.
  ONEDNN_OPS_INLINE bool find(Index place, Tile<Index>& tile) {
    if (p_.ragged == kRaggedNone) {
      const Index count = tiling_.count(p_, {});
      const auto [group, index] = place < count ? Division<Index>{0, place} : divide(place, count);
      tile = tiling_.tile(p_, group, {}, index);
      return group < p_.groups.count;
    }
    while (place >= window_tiles_end_) {
      if (first_group_ + width() >= groups_with_padding(p_)) return false;
      slide();
    }
    const int owner = sycl::reduce_over_group(lanes_, int{tiles_.end <= place}, sycl::plus<int>());
    const Span<Index> span{from_lane(span_.begin, owner), from_lane(span_.end, owner)};
    tile = tiling_.tile(p_, first_group_ + owner, span, place - from_lane(tiles_.begin, owner));
    return true;
  }

 private:
  ONEDNN_OPS_INLINE int lane() const { return lanes_.get_local_linear_id(); }
  ONEDNN_OPS_INLINE int width() const { return lanes_.get_max_local_range()[0]; }
  ONEDNN_OPS_INLINE Index from_lane(Index value, int lane) const {
    return sycl::select_from_group(lanes_, value, lane);
  }

  ONEDNN_OPS_INLINE void slide() {
    first_group_ += width();
    const Index group = first_group_ + lane();
    const Index stored = max(next_end_, from_lane(span_.end, width() - 1));
    // Loaded a window early, to hide the latency behind the scans.
    next_end_ = stored_end(p_.groups, group + width(), ragged_size(p_));

    const Index before = from_lane(span_.end, width() - 1);
    span_.end = sycl::inclusive_scan_over_group(lanes_, stored, sycl::maximum<Index>());
    const Index previous = sycl::shift_group_right(lanes_, span_.end);
    span_.begin = lane() == 0 ? before : previous;

    const Index length = span_.end - span_.begin;
    const bool wanted = !chooses_ || (length >= lengths_.begin && length < lengths_.end);
    const Index count = wanted && group < groups_with_padding(p_) ? tiling_.count(p_, span_) : 0;
    tiles_.end =
        window_tiles_end_ + sycl::inclusive_scan_over_group(lanes_, count, sycl::plus<Index>());
    tiles_.begin = tiles_.end - count;
    window_tiles_end_ = from_lane(tiles_.end, width() - 1);
  }

  const Gemm& p_;
  const Tiling<Index> tiling_;
  const sycl::sub_group lanes_;
  Index first_group_, window_tiles_end_ = 0;
  Span<Index> span_{}, tiles_{};  // of this lane's group
  Index next_end_ = 0;
  Span<Index> lengths_{};
  bool chooses_ = false;
};

// Calls `body(tile)` for each pass of this work-group's tiles: every n-th, for n work-groups.
template <class Index, class Body>
ONEDNN_OPS_INLINE void for_each_tile(const Gemm& p, Tiling<Index> tiling, sycl::nd_item<1> item,
                                     Body body) {
  TileCursor<Index> cursor(p, tiling, item.get_sub_group());
  Tile<Index> tile;
  for (Index place = item.get_group(0); cursor.find(place, tile); place += item.get_group_range(0))
    for_each_pass(p, tile, body);
}

}  // namespace onednn_ops::gpu
