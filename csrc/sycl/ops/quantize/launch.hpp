// Picks the kernels that quantize a problem.
#pragma once
#include "sycl/launch/grid.hpp"
#include "sycl/ops/quantize/shapes.hpp"
#include "sycl/ops/vectors_launch.hpp"

namespace onednn_ops::gpu {

struct QuantizeDenseKernel;
struct QuantizeBlocksKernel;
struct QuantizeBytesKernel;
struct QuantizeStaticKernel;

// Whether the input is nothing but aligned vectors, and a block a whole team's worth of them.
inline bool suits_dense_kernel(const Quantize& p) {
  using S = QuantizeShape;
  const bool dense =
      p.rows == 1 && p.in.col_stride == 1 && (p.groups == 1 || p.in.group_stride == p.cols);
  const bool aligned = (std::uintptr_t(p.in.data) | std::uintptr_t(p.data)) % 16 == 0;
  const bool fills_team = p.block_cols >= S::kVector &&
                          p.block_cols <= S::kVector * S::kWorkItems &&
                          is_power_of_two(p.block_cols);
  return p.format != kFormatNone && dense && aligned && fills_team && p.cols % p.block_cols == 0;
}

// The largest team that has no more work-items than `vectors`.
inline int team_bits_for(int64_t vectors) {
  return 63 - __builtin_clzll(clamp<int64_t>(vectors, 1, QuantizeShape::kWorkItems));
}

template <class Launcher>
void dispatch(Launcher& launcher, const Quantize& given) {
  using S = QuantizeShape;
  using L = QuantizeLaunch;
  const Quantize p = with_rows_joined(given);
  const auto grid = [&](int64_t work_items) {
    const int64_t wanted = ceil_div(work_items, S::kWorkItems);
    return Grid{resident_groups(launcher, wanted, 1024), S::kWorkItems};
  };
  const int64_t blocks = block_count(p),
                vectors = p.block_rows * ceil_div(p.block_cols, S::kVector);
  if (suits_dense_kernel(p))
    return launcher.template launch<QuantizeDenseKernel>(
        L{p, team_bits_for(vectors)}, grid(ceil_div(blocks * vectors, S::kHeldVectors)));

  const auto launch = [&](int steps, int64_t units, int team_bits, bool rows_first = false) {
    launcher.template launch<QuantizeBlocksKernel>(L{p, team_bits, steps, rows_first},
                                                   grid(units << team_bits));
  };
  // With a block of odd width, a byte of 4-bit elements can belong to two blocks.
  const bool shares_bytes = is_packed(p) && p.block_cols % 2 && p.col_blocks > 1;
  const int encode = p.format == kFormatNone || shares_bytes ? 0 : L::kEncode;
  if (p.parts > 1) {
    const int team_bits = team_bits_for(S::kWorkItems);
    launch(L::kMeasure, blocks * p.parts, team_bits);
    launch(L::kScale, blocks, team_bits_for(p.parts));
    if (encode) launch(encode, blocks * p.parts, team_bits);
  } else {
    // Small teams leave a sub-group enough rows to use all of each cache line.
    const bool rows_first = p.block_rows == 1 && p.rows > 1 && p.in.row_stride < p.in.col_stride;
    const int64_t team = rows_first ? min<int64_t>(vectors, 4) : vectors / 2;
    launch(L::kMeasure | L::kScale | encode, blocks, team_bits_for(team), rows_first);
  }
  if (shares_bytes)
    launcher.template launch<QuantizeBytesKernel>(p, grid(p.groups * p.rows * ceil_div(p.cols, 2)));
}

template <class Launcher>
void dispatch(Launcher& launcher, const QuantizeStatic& p) {
  launcher.template launch<QuantizeStaticKernel>(
      p, grid_for_vectors(launcher, p.groups * p.rows, p.cols));
}

}  // namespace onednn_ops::gpu
