// What the planning code and the two launchers (SYCL queue, CUDA driver) share. No SYCL here.
//
// A kernel is a named functor whose only member is its parameter struct. A launcher has:
//   int compute_units() const
//   static constexpr bool kCuda
//   template <class Kernel, class Params> void launch(const Params&, Grid)
// CUDA's has more, for the Hopper engine alone.
// Planning code names kernels that are only declared, so the CUDA launcher builds without SYCL.
#pragma once
#include "common/tiles.hpp"

namespace onednn_ops::gpu {

struct Grid {
  int work_groups, work_items;
  int scratch_bytes = 0;  // local memory that is sized at launch; CUDA only
  int cluster = 1;        // work-groups that run side by side, and reach each other's; CUDA only
};

// A kernel that loops over its work never needs more work-groups than can be resident.
template <class Launcher>
int resident_groups(const Launcher& launcher, int64_t wanted, int per_compute_unit) {
  return clamp<int64_t>(wanted, 1, int64_t{launcher.compute_units()} * per_compute_unit);
}

// The shape that the caller asks for, or else the smallest that is meant for the groups' mean rows.
inline int32_t wanted_shape(const Gemm& p, int32_t asked, int decode_rows, int medium_rows) {
  if (asked != kShapeAuto) return asked;
  const int64_t rows = typical_rows(p);
  return rows <= decode_rows ? kShapeDecode : rows <= medium_rows ? kShapeMedium : kShapeLarge;
}

}  // namespace onednn_ops::gpu
