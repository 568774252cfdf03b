// How an XMX engine's accumulators reach the shared epilogue, without a spill in the loop that
// makes them.
#pragma once
#include <sycl/sycl.hpp>

#include "common/epilogue.hpp"
#include "sycl/gemm/xmx/fragments.hpp"

namespace onednn_ops::gpu::xmx {

// A zero that the compiler cannot see through. It would otherwise hoist loop invariants out of the
// tile loop and spill them to make room for the accumulators. Adding this to a value keeps what
// depends on it inside the loop.
ONEDNN_OPS_INLINE int32_t zero_of(const Tile<int32_t>& tile) { return (tile.row | tile.col) >> 31; }

// `p` through an opaque pointer, so that the epilogue's invariants are not hoisted.
ONEDNN_OPS_INLINE Gemm tied_to(const Tile<int32_t>& tile, Gemm p) {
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

// `col` is this lane's column in the first fragment. The accumulators wait in private memory, so
// that the epilogue is compiled once and has every register to itself. With the accumulators in
// registers it spills.
template <class S>
ONEDNN_OPS_INLINE void finish_fragments(
    const Gemm& p, const Tile<int32_t>& tile, int row, int col,
    const Accumulators (&acc)[S::kRowFragments][S::kColFragments]) {
  constexpr int kAcross = S::kColFragments, kCount = S::kRowFragments * kAcross;
  const Gemm tied = tied_to(tile, p);
  Accumulators memory[kCount];
  Accumulators* const waiting = memory + zero_of(tile);
  ONEDNN_OPS_EACH_FRAGMENT
  for (int i = 0; i < kCount; ++i) waiting[i] = acc[i / kAcross][i % kAcross];
  // An even lane finishes both columns of an interleaved gate, one after the other.
  const bool paired = tied.gate.layout == kGateInterleaved;
#pragma nounroll
  for (int turn = 0; turn < kCount << paired; ++turn) {
    const int i = turn >> paired, second = turn & paired;
    const Accumulators fragment = waiting[i];
    float vector[kFragmentRows];
#pragma unroll
    for (int r = 0; r < kFragmentRows; ++r) vector[r] = fragment[r];
    if (second) {
#pragma unroll
      for (float& sum : vector)
        sum =
            sycl::permute_group_by_xor(sycl::ext::oneapi::this_work_item::get_sub_group(), sum, 1);
    }
    if (col & paired) continue;
    finish_vector<Along::kColumn>(tied, tile, row + i / kAcross * kFragmentRows,
                                  col + i % kAcross * S::kLanes + second, vector);
  }
}

}  // namespace onednn_ops::gpu::xmx
