// The grid of a kernel whose work-items each take short runs of a matrix's rows.
#pragma once
#include "sycl/launch.hpp"

namespace onednn_ops::gpu {

struct RunShape {
  static constexpr int kWorkItems = 256, kRun = 8;
};

template <class Launcher>
Grid grid_for_runs(const Launcher& launcher, int64_t rows, int64_t cols) {
  const int64_t wanted = ceil_div(rows * ceil_div(cols, RunShape::kRun), RunShape::kWorkItems);
  return {resident_groups(launcher, wanted, 64), RunShape::kWorkItems};
}

}  // namespace onednn_ops::gpu
