// For kernels with one tile for each work-group, which the hardware hands out as cores come free.
// In a loop over tiles, the compiler would work out all that it could beforehand, and spill it.
//
// Half of a sub-group's fragments begin at one column, and the rest at another. For a gate in
// halves those are the gate's and the linear term's, so a tile makes both in one pass.
#pragma once
#include "sycl/gemm/common/schedule.hpp"
#include "sycl/gemm/xmx/intrinsics.hpp"
#include "sycl/launch/queue/launcher.hpp"

namespace onednn_ops::gpu::xmx {

// Each work-group scans the groups from the first, so they must be few.
inline constexpr int kMaxGroupsForOwnTiles = 1024;

struct Params {
  Gemm p;
  bool paired = false;    // it has a gate in halves, in one pass
  int32_t long_from = 0;  // if not 0, the groups that have this much of k go first
};

// A gate in halves has the tiles that it would have without one, at half their columns.
ONEDNN_OPS_INLINE Gemm without_gate(Gemm p) { return p.gate.layout = kGateNone, p; }

// A SYCL launch has fewer than 2^31 work-items.
template <class S>
bool fits_one_launch(const Gemm& p) {
  return p.groups.count <= kMaxGroupsForOwnTiles &&
         S::kTiling.max_tiles(without_gate(p)) <= INT32_MAX / S::kWorkItems;
}

template <class Kernel, class S, class OwnParams>
void launch_own_tiles(void* queue, OwnParams params) {
  const Gemm& p = params.p;
  params.paired = p.gate.layout == kGateHalves;
  if (p.ragged == kRaggedK) params.long_from = least_long_group(p);
  const int tiles = max<int64_t>(S::kTiling.max_tiles(without_gate(p)), 1);
  QueueLauncher(queue).launch<Kernel>(params, {tiles, S::kWorkItems});
}

// One sub-group searches, and tells the others through `shared`. A tile of no rows is none.
template <class S, bool MayDivideK = false>
ONEDNN_OPS_INLINE Tile<int32_t> find_own_tile(const Params& params, sycl::nd_item<1> item,
                                              Tile<int32_t>& shared) {
  const sycl::sub_group lanes = item.get_sub_group();
  if (lanes.get_group_linear_id() == 0) {
    const Gemm p = without_gate(params.p);
    Tile<int32_t> tile{};
    Span<int32_t> lengths{MayDivideK ? params.long_from : 0, INT32_MAX};
#pragma nounroll
    for (int32_t place = item.get_group(0);; lengths = {0, lengths.begin}) {
      TileCursor<int32_t> cursor(p, S::kTiling, lanes);
      if (MayDivideK) cursor.keep_to(lengths);
      if (cursor.find(place, tile)) break;
      tile.rows = 0, place -= cursor.tiles();
      if (!MayDivideK || lengths.begin == 0) break;
    }
    tile.col >>= params.paired, tile.cols >>= params.paired;
    if (lanes.leader()) shared = tile;
  }
  isa::barrier();
  return shared;
}

// Where a sub-group's accumulators lie in the GEMM.
template <class S>
struct Place {
  static constexpr int kHalf = max(S::kColFragments / 2, 1);  // fragments
  int row, cols[2];
  bool inside;

  ONEDNN_OPS_INLINE Place(const Gemm& p, bool paired, const Tile<int32_t>& tile,
                          unsigned sub_group) {
    const int first_row = S::first_row(sub_group), first_col = S::first_col(sub_group) >> paired;
    row = tile.row + first_row, cols[0] = tile.col + first_col;
    cols[1] = cols[0] + (paired ? int(p.n) >> 1 : S::kSubCols / 2);
    inside = first_row < tile.rows && first_col < tile.cols;
  }

  ONEDNN_OPS_INLINE int col_of(int fragment) const {
    return cols[fragment / kHalf] + fragment % kHalf * S::kLanes;
  }
};

}  // namespace onednn_ops::gpu::xmx
