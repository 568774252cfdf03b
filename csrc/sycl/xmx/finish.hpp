// How an XMX engine's sums reach the shared epilogue, without a spill in the loop that makes them.
#pragma once
#include <sycl/sycl.hpp>

#include "common/epilogue.hpp"
#include "sycl/xmx/fragments.hpp"

namespace onednn_ops::gpu::xmx {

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
