// Launches the gradients of a product's epilogue, which all engines share.
#pragma once
#include "sycl/runs_plan.hpp"

namespace onednn_ops::gpu {

struct EltwiseBackwardKernel;
struct GroupSumsKernel;

struct GroupSumsShape : RunShape {
  // A work-group sums kCols columns of one group, with its rows dealt to kSlices work-items each.
  static constexpr int kCols = 64, kSlices = kWorkItems / (kCols / kRun);
};

template <class Launcher>
void plan(Launcher& launcher, const EltwiseBackward& p) {
  launcher.template launch<EltwiseBackwardKernel>(p, grid_for_runs(launcher, p.rows, p.cols));
}

template <class Launcher>
void plan(Launcher& launcher, const GroupSums& p) {
  using S = GroupSumsShape;
  const int64_t wanted = p.groups.count * ceil_div(p.cols, S::kCols);
  launcher.template launch<GroupSumsKernel>(p,
                                            {resident_groups(launcher, wanted, 16), S::kWorkItems});
}

}  // namespace onednn_ops::gpu
