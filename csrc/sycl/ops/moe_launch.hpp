// Launches an MoE layer's steps around its products, which all engines share.
#pragma once
#include "sycl/ops/vectors_launch.hpp"

namespace onednn_ops::gpu {

struct CountKernel;
struct PlaceKernel;
struct DequantizeKernel;
template <class Vectors>
struct GatherKernel;
template <class Vectors>
struct PermuteKernel;
template <class Vectors>
struct CombineKernel;
template <class Vectors>
struct GateBackwardKernel;

struct RouteShape {
  // More experts than local memory holds counters for are taken a window at a time.
  static constexpr int kWorkItems = 256, kWindow = 1024;
};

template <class Launcher>
void dispatch(Launcher& launcher, const Route& p) {
  const Grid grid{p.chunks, RouteShape::kWorkItems};
  if (p.chunks > 1) launcher.template launch<CountKernel>(p, grid);
  launcher.template launch<PlaceKernel>(p, grid);
}

template <class Launcher>
void dispatch(Launcher& launcher, const Gather& p) {
  if (!p.in_rows)
    return launcher.template launch<DequantizeKernel>(p,
                                                      grid_for_vectors(launcher, p.rows, p.cols));
  launch_copy<GatherKernel>(launcher, p, grid_for_rows(launcher, p.rows, p.cols));
}

template <class Launcher>
void dispatch(Launcher& launcher, const Permute& p) {
  launch_copy<PermuteKernel>(launcher, p, grid_for_rows(launcher, p.tokens, p.cols));
}

template <class Launcher>
void dispatch(Launcher& launcher, const Combine& p) {
  launch_on_vectors<CombineKernel>(launcher, p, grid_for_rows(launcher, p.tokens, p.cols),
                                   {p.in, p.out});
}

// A sub-group takes a slot.
template <class Launcher>
void dispatch(Launcher& launcher, const GateBackward& p) {
  constexpr int kWidestSubGroup = 32;
  const Grid grid =
      grid_for_vectors(launcher, p.tokens * p.top_k, kWidestSubGroup * VectorShape::kVector);
  launch_on_vectors<GateBackwardKernel>(
      launcher, p, grid, {p.pre_activation, p.grad, p.grad_pre_activation, p.weighted});
}

}  // namespace onednn_ops::gpu
