// How an XMX engine deals a tile to a work-group's sub-groups.
#pragma once
#include "common/tiles.hpp"
#include "sycl/gemm/xmx/fragments.hpp"

namespace onednn_ops::gpu::xmx {

// A work-group is GridRows x GridCols sub-groups, and each of those makes SubRows x SubCols
// accumulators. It takes `Step` of k at a time.
template <int Lanes, int SubRows, int SubCols, int GridRows, int GridCols, int Step, int Registers>
struct Shape {
  static constexpr int kLanes = Lanes, kSubRows = SubRows, kSubCols = SubCols, kStep = Step;
  static constexpr int kRows = SubRows * GridRows, kCols = SubCols * GridCols;
  static constexpr int kSubGroups = GridRows * GridCols, kWorkItems = kSubGroups * Lanes;
  static constexpr int kRowFragments = SubRows / kFragmentRows, kColFragments = SubCols / Lanes;
  static constexpr int kSlices = Step / kFragmentK, kRegisters = Registers;
  // An Xe core runs 1024 work-items of these engines with 128 registers, or half with 256.
  static constexpr int kPerComputeUnit = 1024 * 128 / Registers / kWorkItems;
  static constexpr Tiling<int32_t> kTiling{kRows, kCols, 8};

  ONEDNN_OPS_INLINE static int first_row(unsigned sub_group) {
    return sub_group / GridCols * SubRows;
  }
  ONEDNN_OPS_INLINE static int first_col(unsigned sub_group) {
    return sub_group % GridCols * SubCols;
  }
};

// `Parts` times the sub-groups of shape S, on one tile.
template <class S, int Parts>
struct InParts : S {
  static constexpr int kParts = Parts, kPartSubGroups = S::kSubGroups;
  static constexpr int kSubGroups = Parts * S::kSubGroups, kWorkItems = Parts * S::kWorkItems;
  static constexpr int kPerComputeUnit = S::kPerComputeUnit / Parts;
};

}  // namespace onednn_ops::gpu::xmx
