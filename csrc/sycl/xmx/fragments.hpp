// What both XMX engines hold in registers, and how their sums reach the shared epilogue.
//
// dpas multiplies an 8x16 piece of a by a 16xL piece of b, for a sub-group of L lanes. Pairs of
// 16-bit values are packed with the lower k in the lower bits. Component i of lane l holds:
//
//              L = 16 (xe)             L = 8 (xe_hpg)
//   a          Halves: a[i][l]         Pairs: a[i][2l], a[i][2l + 1]
//   b          Pairs: b[2i][l], b[2i + 1][l]
//   sums       Sums: c[i][l]
//
// With 8-bit integers the pieces are 32 deep, and two neighbours along k take each value's place.
#pragma once
#include <sycl/sycl.hpp>

#include "common/epilogue.hpp"

// Fragments stay in registers only in unrolled loops. The emulation compiles far faster without.
#ifdef ONEDNN_OPS_EMULATE
#define ONEDNN_OPS_EACH_FRAGMENT _Pragma("nounroll")
#else
#define ONEDNN_OPS_EACH_FRAGMENT _Pragma("unroll")
#endif

namespace onednn_ops::gpu::xmx {

inline constexpr int kFragmentRows = 8, kFragmentDepth = 16;

using Halves = short __attribute__((ext_vector_type(8)));
using Pairs = int __attribute__((ext_vector_type(8)));
using Sums = float __attribute__((ext_vector_type(8)));
using IntegerSums = Pairs;

// A work-group is GridRows x GridCols sub-groups, and each of those makes SubRows x SubCols sums.
// It takes `Step` of k at a time.
template <int Lanes, int SubRows, int SubCols, int GridRows, int GridCols, int Step, int Registers>
struct Shape {
  static constexpr int kLanes = Lanes, kSubRows = SubRows, kSubCols = SubCols, kStep = Step;
  static constexpr int kRows = SubRows * GridRows, kCols = SubCols * GridCols;
  static constexpr int kSubGroups = GridRows * GridCols, kWorkItems = kSubGroups * Lanes;
  static constexpr int kRowFragments = SubRows / kFragmentRows, kColFragments = SubCols / Lanes;
  static constexpr int kSlices = Step / kFragmentDepth, kRegisters = Registers;
  // An Xe core runs 1024 work-items of these engines with 128 registers, or half with 256.
  static constexpr int kPerComputeUnit = 1024 * 128 / Registers / kWorkItems;
  static constexpr Tiling<int32_t> kTiling{kRows, kCols, 8};

  ONEDNN_OPS_INLINE static int first_row(int sub_group) { return sub_group / GridCols * SubRows; }
  ONEDNN_OPS_INLINE static int first_col(int sub_group) { return sub_group % GridCols * SubCols; }
};

// Zero, unknown to the compiler. It works out all that it can before the tile loop, and then spills
// it to make room for the sums. Adding this to a value keeps what follows from it within the loop.
ONEDNN_OPS_INLINE int32_t zero_of(const Tile<int32_t>& tile) { return (tile.row | tile.col) >> 31; }

// `p`, such that the epilogue's many invariants seem to depend on the tile.
ONEDNN_OPS_INLINE Product tied_to(const Tile<int32_t>& tile, Product p) {
  const int32_t zero = zero_of(tile);
  const auto tie = [&](Matrix& matrix) { matrix.row_stride += zero, matrix.type += zero; };
  tie(p.bias);
  tie(p.residual);
  tie(p.out);
  tie(p.pre_activation);
  p.activation.algorithm += zero;
  p.activation.alpha += zero;
  p.activation.beta += zero;
  p.gate.layout += zero;
  p.gate.limit += zero;
  return p;
}

// `col` is this lane's column in the first fragment. The sums wait in private memory, so that the
// epilogue is compiled once and has every register to itself. With the sums in registers it spills.
template <class S>
ONEDNN_OPS_INLINE void finish_fragments(const Product& p, const Tile<int32_t>& tile, int row,
                                        int col,
                                        const Sums (&sums)[S::kRowFragments][S::kColFragments]) {
  constexpr int kAcross = S::kColFragments, kCount = S::kRowFragments * kAcross;
  const Product tied = tied_to(tile, p);
  Sums memory[kCount];
  Sums* const waiting = memory + zero_of(tile);
  ONEDNN_OPS_EACH_FRAGMENT
  for (int i = 0; i < kCount; ++i) waiting[i] = sums[i / kAcross][i % kAcross];
  // An even lane finishes both columns of an interleaved gate, one after the other.
  const bool paired = tied.gate.layout == kGateInterleaved;
#pragma nounroll
  for (int turn = 0; turn < kCount << paired; ++turn) {
    const int i = turn >> paired, second = turn & paired;
    const Sums fragment = waiting[i];
    float run[kFragmentRows];
#pragma unroll
    for (int r = 0; r < kFragmentRows; ++r) run[r] = fragment[r];
    if (second) {
#pragma unroll
      for (float& sum : run)
        sum =
            sycl::permute_group_by_xor(sycl::ext::oneapi::this_work_item::get_sub_group(), sum, 1);
    }
    if (col & paired) continue;
    finish_run<Along::kColumn>(tied, tile, row + i / kAcross * kFragmentRows,
                               col + i % kAcross * S::kLanes + second, run);
  }
}

}  // namespace onednn_ops::gpu::xmx
