// The grid of a kernel whose work-items each take short runs of a matrix's rows.
#pragma once
#include <initializer_list>

#include "common/access.hpp"
#include "sycl/launch.hpp"

namespace onednn_ops::gpu {

struct RunShape {
  static constexpr int kWorkItems = 256, kRun = 8;
};

template <class Launcher>
Grid grid_for_runs(const Launcher& launcher, int64_t rows, int64_t cols) {
  const int64_t wanted = ceil_div(rows * ceil_div(cols, RunShape::kRun), RunShape::kWorkItems);
  return {resident_groups(launcher, wanted, 32), RunShape::kWorkItems};
}

// Whether those present of `matrices` have one type, and aligned rows of whole runs.
inline bool has_whole_runs(int64_t cols, std::initializer_list<Matrix> matrices) {
  bool whole = cols % RunShape::kRun == 0;
  for (const Matrix& m : matrices)
    whole &= !m.data || (m.type == matrices.begin()->type && m.col_stride == 1 &&
                         m.row_stride % RunShape::kRun == 0 &&
                         reinterpret_cast<std::uintptr_t>(m.data) % 16 == 0);
  return whole;
}

// Launches Kernel<WholeRuns> if the matrices allow it, and else Kernel<AnyRuns>.
template <template <class> class Kernel, class Launcher, class Problem>
void launch_on_runs(Launcher& launcher, const Problem& p, Grid grid,
                    std::initializer_list<Matrix> matrices) {
  const int32_t type = matrices.begin()->type;
  const bool whole = has_whole_runs(p.cols, matrices);
  if (whole && type == kBFloat16)
    return launcher.template launch<Kernel<WholeRuns<BFloat16>>>(p, grid);
  if (whole && type == kFloat16)
    return launcher.template launch<Kernel<WholeRuns<Float16>>>(p, grid);
  launcher.template launch<Kernel<AnyRuns>>(p, grid);
}

}  // namespace onednn_ops::gpu
