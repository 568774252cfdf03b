// The grid of a kernel whose work-items each take short vectors of a matrix's rows.
#pragma once
#include <initializer_list>

#include "common/access.hpp"
#include "sycl/launch/grid.hpp"

namespace onednn_ops::gpu {

struct VectorShape {
  static constexpr int kWorkItems = 256, kVector = 8;
};

template <class Launcher>
Grid grid_for_vectors(const Launcher& launcher, int64_t rows, int64_t cols) {
  const int64_t wanted =
      ceil_div(rows * ceil_div(cols, VectorShape::kVector), VectorShape::kWorkItems);
  return {resident_groups(launcher, wanted, 32), VectorShape::kWorkItems};
}

// For `moe`, whose rows are fewer than 2^31. So must a SYCL launch's work-items be.
template <class Launcher>
Grid grid_for_rows(const Launcher& launcher, int64_t rows, int64_t cols) {
  return Launcher::kCuda ? grid_for_vectors(launcher, rows, cols)
                         : Grid{int(clamp<int64_t>(rows, 1, 1 << 22)), VectorShape::kWorkItems};
}

// Whether those present of `matrices` have one type, and aligned rows of whole vectors.
inline bool has_whole_vectors(int64_t cols, std::initializer_list<Matrix> matrices) {
  bool whole = cols % VectorShape::kVector == 0;
  for (const Matrix& m : matrices)
    whole &= !m.data || (m.type == matrices.begin()->type && m.col_stride == 1 &&
                         m.row_stride % VectorShape::kVector == 0 &&
                         reinterpret_cast<std::uintptr_t>(m.data) % 16 == 0);
  return whole;
}

// Launches Kernel<WholeVectors> if the matrices allow it, and else Kernel<AnyVectors>.
template <template <class> class Kernel, class Launcher, class Problem>
void launch_on_vectors(Launcher& launcher, const Problem& p, Grid grid,
                       std::initializer_list<Matrix> matrices) {
  const int32_t type = matrices.begin()->type;
  const bool whole = has_whole_vectors(p.cols, matrices);
  if (whole && type == kBFloat16)
    return launcher.template launch<Kernel<WholeVectors<BFloat16>>>(p, grid);
  if (whole && type == kFloat16)
    return launcher.template launch<Kernel<WholeVectors<Float16>>>(p, grid);
  launcher.template launch<Kernel<AnyVectors>>(p, grid);
}

// For a kernel that only moves `p.in`'s rows to `p.out`. Intel's GPUs would round each 16-bit value
// in software, so they move pairs of them as float32.
template <template <class> class Kernel, class Launcher, class Problem>
void launch_copy(Launcher& launcher, Problem p, Grid grid) {
  if constexpr (!Launcher::kCuda) {
    const int per_word = 4 / float_bytes(p.in.type);
    if (!has_whole_vectors(p.cols, {p.in, p.out}) || p.cols % (per_word * VectorShape::kVector))
      return launcher.template launch<Kernel<AnyVectors>>(p, grid);
    p.cols /= per_word, p.in.row_stride /= per_word, p.out.row_stride /= per_word;
    launcher.template launch<Kernel<WholeVectors<float>>>(p, grid);
  } else {
    launch_on_vectors<Kernel>(launcher, p, grid, {p.in, p.out});
  }
}

}  // namespace onednn_ops::gpu
