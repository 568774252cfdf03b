// Launches the gradients of a product's epilogue, which all engines share.
#pragma once
#include "sycl/runs_plan.hpp"

namespace onednn_ops::gpu {

template <class Runs>
struct EltwiseBackwardKernel;
template <class Runs>
struct GroupSumsKernel;

struct GroupSumsShape : RunShape {
  // A work-group sums kCols columns of one group, with its rows dealt to kSlices work-items each.
  static constexpr int kCols = 64, kSlices = kWorkItems / (kCols / kRun);
};

template <class Launcher>
void plan(Launcher& launcher, const EltwiseBackward& p) {
  launch_on_runs<EltwiseBackwardKernel>(launcher, p, grid_for_runs(launcher, p.rows, p.cols),
                                        {p.grad, p.pre_activation, p.out});
}

template <class Launcher>
void plan(Launcher& launcher, const GroupSums& p) {
  using S = GroupSumsShape;
  const int64_t wanted = p.groups.count * ceil_div(p.cols, S::kCols);
  const Grid grid{resident_groups(launcher, wanted, 16), S::kWorkItems};
  // Partial sums are float32.
  if (p.in.type == kFloat32 && has_whole_runs(p.cols, {p.in}))
    return launcher.template launch<GroupSumsKernel<WholeRuns<float>>>(p, grid);
  launch_on_runs<GroupSumsKernel>(launcher, p, grid, {p.in});
}

}  // namespace onednn_ops::gpu
