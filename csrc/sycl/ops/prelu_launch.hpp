// Deals PReLU's tiles to teams of work-items, and launches it.
#pragma once
#include <initializer_list>

#include "common/access.hpp"
#include "sycl/launch/grid.hpp"
#include "sycl/ops/prelu_integers_launch.hpp"

namespace onednn_ops::gpu {

template <bool Backward, bool IsPacked>
struct PreluKernel;

struct PreluShape {
  static constexpr int kWorkItems = 256;
  static constexpr int kPackedBytes = 16, kGeneralVector = 4, kLongestVector = kPackedBytes / 2;
  static constexpr int kVectorsPerItem = 8, kMinLanes = 16;
};

// A team of `slices` by `lanes` work-items takes a tile: one chunk of one group, in one strip of
// columns. Each lane keeps to one vector of columns, and the slices take the rows in turn. Where
// the columns share a slope there is one lane, and the slices take all the chunk's vectors in turn.
struct PreluParams {
  Prelu p;
  int64_t vectors_per_row, strips, first_tile;
  int64_t turns, turns_per_chunk;  // a group's rows, or its vectors
  int64_t row_step, vector_step;   // between one slice's turns
  int32_t vector_length, lanes, slices, teams;
};

// Whether the data has one float type, and every vector of it is whole and aligned.
inline bool has_whole_vectors(const Prelu& p) {
  const int vector = PreluShape::kPackedBytes / float_bytes(p.x.type);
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
  return counts % vector == 0;
}

inline PreluParams prelu_params(const Prelu& p, bool packed) {
  using S = PreluShape;
  PreluParams q{p};
  q.vector_length = packed ? S::kPackedBytes / float_bytes(p.x.type) : S::kGeneralVector;
  q.vectors_per_row = ceil_div(p.cols, q.vector_length);
  q.turns = p.cols_share ? p.rows * q.vectors_per_row : p.rows;
  const int64_t per_chunk = ceil_div(q.turns, p.chunks);

  const int64_t across = p.cols_share ? 1 : q.vectors_per_row;
  const int64_t widest = S::kWorkItems / ceil_div(per_chunk, S::kVectorsPerItem);
  q.strips = ceil_div(across, max<int64_t>(widest, S::kMinLanes));
  q.lanes = ceil_div(across, q.strips);
  q.slices = min<int64_t>(ceil_div(per_chunk, 2), S::kWorkItems / q.lanes);
  q.teams = S::kWorkItems / (q.lanes * q.slices);

  q.turns_per_chunk = ceil_div(per_chunk, q.slices) * q.slices;
  q.row_step = p.cols_share ? q.slices / q.vectors_per_row : q.slices;
  q.vector_step = p.cols_share ? q.slices % q.vectors_per_row : 0;
  return q;
}

template <bool IsPacked, class Launcher>
void launch_prelu(Launcher& launcher, const Prelu& p) {
  // A loop over tiles in the kernel would hold a third more registers. SYCL counts work-items in
  // 31 bits, so a vast problem takes several launches.
  constexpr int64_t kMaxGroups = 1 << 22;
  PreluParams q = prelu_params(p, IsPacked);
  for (const int64_t tiles = p.chunks * p.groups * q.strips; q.first_tile < tiles;
       q.first_tile += kMaxGroups * q.teams) {
    const Grid grid{int(min(ceil_div(tiles - q.first_tile, q.teams), kMaxGroups)),
                    PreluShape::kWorkItems};
    if (p.grad.data)
      launcher.template launch<PreluKernel<true, IsPacked>>(q, grid);
    else
      launcher.template launch<PreluKernel<false, IsPacked>>(q, grid);
  }
}

template <class Launcher>
void dispatch(Launcher& launcher, const Prelu& p) {
  if (has_integers(p)) return launch_prelu_integers(launcher, p);
  if (has_whole_vectors(p))
    launch_prelu<true>(launcher, p);
  else
    launch_prelu<false>(launcher, p);
}

}  // namespace onednn_ops::gpu
