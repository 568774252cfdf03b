// Launches the gradients of a product's epilogue, which all engines share.
#pragma once
#include "sycl/launch.hpp"

namespace onednn_ops::gpu {

struct EltwiseBackwardKernel;
struct GroupSumsKernel;

struct GradientShape {
  static constexpr int kWorkItems = 256, kRun = 8;
  // A work-group sums kCols columns of one group, with its rows dealt to kSlices work-items each.
  static constexpr int kCols = 64, kSlices = kWorkItems / (kCols / kRun);
};

template <class Launcher>
const char* plan(Launcher& launcher, const EltwiseBackward& p, const Context&) {
  using S = GradientShape;
  const int64_t wanted = ceil_div(p.rows * ceil_div(p.cols, S::kRun), S::kWorkItems);
  launcher.template launch<EltwiseBackwardKernel>(
      p, {resident_groups(launcher, wanted, 16), S::kWorkItems});
  return "portable";
}

template <class Launcher>
const char* plan(Launcher& launcher, const GroupSums& p, const Context&) {
  using S = GradientShape;
  const int64_t wanted = p.groups.count * ceil_div(p.cols, S::kCols);
  launcher.template launch<GroupSumsKernel>(p,
                                            {resident_groups(launcher, wanted, 16), S::kWorkItems});
  return "portable";
}

}  // namespace onednn_ops::gpu
