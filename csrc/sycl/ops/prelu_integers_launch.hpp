// Launches PReLU for integers.
#pragma once
#include "common/prelu_integers.hpp"
#include "sycl/launch/grid.hpp"

namespace onednn_ops::gpu {

struct PreluIntegersKernel;

struct PreluIntegersShape {
  static constexpr int kWorkItems = 256, kVector = 8, kGroupsPerComputeUnit = 8;
};

template <class Launcher>
void launch_prelu_integers(Launcher& launcher, const Prelu& p) {
  using S = PreluIntegersShape;
  const int64_t wanted = ceil_div(p.groups * p.rows * ceil_div(p.cols, S::kVector), S::kWorkItems);
  const Grid grid{resident_groups(launcher, wanted, S::kGroupsPerComputeUnit), S::kWorkItems};
  launcher.template launch<PreluIntegersKernel>(p, grid);
}

}  // namespace onednn_ops::gpu
