// The GEMV's epilogues. Each warp holds a partial sum of the tile.
#pragma once
#include <sycl/sycl.hpp>

#include "sycl/gemm/common/activations.hpp"
#include "sycl/gemm/common/staged_accumulators.hpp"
#include "sycl/gemm/hopper/column_terms.hpp"
#include "sycl/gemm/hopper/ptx.hpp"
#include "sycl/gemm/hopper/shapes.hpp"

namespace onednn_ops::gpu::hopper {

// Where the tile is `paired`, the second half of its columns are the twins of the first.
struct GemvColumn {
  int offset;  // from the tile's first column; past the tile's edge, that of its last
  bool inside, twin;

  ONEDNN_OPS_INLINE GemvColumn(const GemvParams& params, const Tile<int32_t>& tile, int index) {
    twin = params.paired && index >= Gemv::kCols / 2;
    index -= twin * Gemv::kCols / 2;
    inside = index < tile.cols;
    offset = min(index, tile.cols - 1) + twin * int(params.p.n >> 1);
  }
};

// A warp adds up a row of the staged parts, in a fixed order, and each lane has a column.
template <int32_t Type>
struct GemvStores {
  using S = Gemv;
  using Staged = StagedAccumulators<S::kRows, S::kCols>;

  const GemvParams& params;
  const Tile<int32_t>& tile;
  Staged (&staged)[S::kMaxWarps];
  const sycl::nd_item<1> item;
  const int warp = ptx::warp(), lane = ptx::lane(), warps = item.get_local_range(0) / 32;

  // Any epilogue.
  ONEDNN_OPS_INLINE void finished() const {
#pragma nounroll
    for (int row = warp; row < tile.rows; row += warps) staged[0].at[row][lane] = total(row);
    staged[0].finish(params.p, tile, 0, 0, 32 * warp + lane, 32 * warps,
                     [&]() ONEDNN_OPS_INLINE_LAMBDA { sycl::group_barrier(item.get_group()); });
  }

  // For the epilogues that `fuses_packed` accepts. The general one's branches would double the time
  // of a small GEMM.
  ONEDNN_OPS_INLINE void fused(const ColumnTerms& terms) const {
    const Gemm& p = params.p;
    const GemvColumn column(params, tile, lane);
    const bool interleaved = p.gate.layout == kGateInterleaved, gated = p.gate.layout != kGateNone;
    const bool stores = column.inside && !column.twin && !(interleaved && lane % 2);
    const int col = tile.col + column.offset;
#pragma nounroll
    for (int row = warp; row < tile.rows; row += warps) {
      const auto write = [&](const Matrix& matrix, int at, float value) ONEDNN_OPS_INLINE_LAMBDA {
        narrow(value, static_cast<Element<Type>*>(
                          matrix.data)[offset_of(matrix, tile.group, tile.row + row, 0) + at]);
      };
      const float sum = terms.apply(total(row));
      if (p.pre_activation.data && column.inside) write(p.pre_activation, col, sum);
      const float linear =
          sycl::permute_group_by_xor(item.get_sub_group(), sum, interleaved ? 1 : S::kCols / 2);
      float value[] = {gated ? gate_input(p.gate, sum) : sum};
      FusedActivations::apply(p.activation, value);
      if (gated) value[0] *= linear_factor(p.gate, linear);
      if (stores) write(p.out, col >> interleaved, tile.padding ? 0 : value[0]);
    }
    sycl::group_barrier(item.get_group());
  }

 private:
  ONEDNN_OPS_INLINE float total(int row) const {
    float sum = 0;
#pragma unroll
    for (int other = 0; other < S::kMaxWarps; ++other)
      if (other < warps) sum += staged[other].at[row][lane];
    return sum;
  }
};

}  // namespace onednn_ops::gpu::hopper
