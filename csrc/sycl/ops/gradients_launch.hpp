// Launches the gradients of a GEMM's epilogue, which all engines share.
#pragma once
#include "sycl/ops/vectors_launch.hpp"

namespace onednn_ops::gpu {

template <class Vectors>
struct EltwiseBackwardKernel;
template <class Vectors>
struct GroupSumsKernel;

struct GroupSumsShape : VectorShape {
  // A work-group sums kCols columns of one group, with its rows dealt to kSlices work-items each.
  static constexpr int kCols = 64, kSlices = kWorkItems / (kCols / kVector);
};

// Such as the parts of a split k. Most slices would be idle, so a work-item takes all the rows.
ONEDNN_OPS_INLINE bool has_few_rows(const GroupSums& p) {
  return !p.groups.ends && p.groups.step <= GroupSumsShape::kSlices / 2;
}

template <class Launcher>
void dispatch(Launcher& launcher, const EltwiseBackward& p) {
  launch_on_vectors<EltwiseBackwardKernel>(launcher, p, grid_for_vectors(launcher, p.rows, p.cols),
                                           {p.grad, p.pre_activation, p.out});
}

template <class Launcher>
void dispatch(Launcher& launcher, const GroupSums& p) {
  using S = GroupSumsShape;
  const int64_t wanted = p.groups.count * ceil_div(p.cols, S::kCols);
  const Grid grid = has_few_rows(p) ? grid_for_vectors(launcher, p.groups.count, p.cols)
                                    : Grid{resident_groups(launcher, wanted, 16), S::kWorkItems};
  // Partial sums are float32.
  if (p.in.type == kFloat32 && has_whole_vectors(p.cols, {p.in}))
    return launcher.template launch<GroupSumsKernel<WholeVectors<float>>>(p, grid);
  launch_on_vectors<GroupSumsKernel>(launcher, p, grid, {p.in});
}

}  // namespace onednn_ops::gpu
