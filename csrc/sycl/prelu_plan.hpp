// Deals PReLU's tiles to teams of work-items, and launches it.
#pragma once
#include <initializer_list>

#include "common/access.hpp"
#include "sycl/launch.hpp"
#include "sycl/prelu_integers_plan.hpp"

namespace onednn_ops::gpu {

template <bool Backward, bool IsPacked>
struct PreluKernel;

struct PreluShape {
  static constexpr int kWorkItems = 256;
  static constexpr int kPackedBytes = 16, kGeneralRun = 4, kLongestRun = kPackedBytes / 2;
  static constexpr int kRunsPerItem = 8, kLeastLanes = 16;
};

// A team of `slices` by `lanes` work-items takes a tile: one chunk of one group, in one strip of
// columns. Each lane keeps to one run of columns, and the slices take the rows in turn. Where the
// columns share a slope there is one lane, and the slices take all the chunk's runs in turn.
struct PreluParams {
  Prelu p;
  int64_t runs_per_row, strips, first_tile;
  int64_t turns, turns_per_chunk;  // a group's rows, or its runs
  int64_t row_step, run_step;      // between one slice's turns
  int32_t run_length, lanes, slices, teams;
};

// Whether the data has one float type, and every run of it is whole and aligned.
inline bool has_whole_runs(const Prelu& p) {
  const int run = PreluShape::kPackedBytes / float_bytes(p.x.type);
  int64_t counts = p.cols;
  for (const Matrix& matrix : {p.x, p.grad, p.out}) {
    if (!matrix.data) continue;
    if (matrix.type != p.x.type || matrix.col_stride != 1) return false;
    if (reinterpret_cast<std::uintptr_t>(matrix.data) % PreluShape::kPackedBytes) return false;
    counts |= matrix.group_stride | matrix.row_stride;
  }
  for (const auto& axis : p.inner_groups)
    counts |= axis.strides.x | axis.strides.grad | axis.strides.out;
  for (const auto& axis : p.inner_rows)
    if (axis.size > 1) return false;
  return counts % run == 0;
}

inline PreluParams prelu_params(const Prelu& p, bool packed) {
  using S = PreluShape;
  PreluParams q{p};
  q.run_length = packed ? S::kPackedBytes / float_bytes(p.x.type) : S::kGeneralRun;
  q.runs_per_row = ceil_div(p.cols, q.run_length);
  q.turns = p.cols_share ? p.rows * q.runs_per_row : p.rows;
  const int64_t per_chunk = ceil_div(q.turns, p.chunks);

  const int64_t across = p.cols_share ? 1 : q.runs_per_row;
  const int64_t widest = S::kWorkItems / ceil_div(per_chunk, S::kRunsPerItem);
  q.strips = ceil_div(across, greater<int64_t>(widest, S::kLeastLanes));
  q.lanes = ceil_div(across, q.strips);
  q.slices = lesser<int64_t>(ceil_div(per_chunk, 2), S::kWorkItems / q.lanes);
  q.teams = S::kWorkItems / (q.lanes * q.slices);

  q.turns_per_chunk = ceil_div(per_chunk, q.slices) * q.slices;
  q.row_step = p.cols_share ? q.slices / q.runs_per_row : q.slices;
  q.run_step = p.cols_share ? q.slices % q.runs_per_row : 0;
  return q;
}

template <bool IsPacked, class Launcher>
void launch_prelu(Launcher& launcher, const Prelu& p) {
  // A loop over tiles in the kernel would hold a third more registers. SYCL counts work-items in
  // 31 bits, so a vast problem takes several launches.
  constexpr int64_t kMostGroups = 1 << 22;
  PreluParams q = prelu_params(p, IsPacked);
  for (const int64_t tiles = p.chunks * p.groups * q.strips; q.first_tile < tiles;
       q.first_tile += kMostGroups * q.teams) {
    const Grid grid{int(lesser(ceil_div(tiles - q.first_tile, q.teams), kMostGroups)),
                    PreluShape::kWorkItems};
    if (p.grad.data)
      launcher.template launch<PreluKernel<true, IsPacked>>(q, grid);
    else
      launcher.template launch<PreluKernel<false, IsPacked>>(q, grid);
  }
}

template <class Launcher>
void plan(Launcher& launcher, const Prelu& p) {
  if (has_integers(p)) return launch_prelu_integers(launcher, p);
  if (has_whole_runs(p))
    launch_prelu<true>(launcher, p);
  else
    launch_prelu<false>(launcher, p);
}

}  // namespace onednn_ops::gpu
