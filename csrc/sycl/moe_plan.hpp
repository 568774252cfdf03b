// Launches an MoE layer's steps around its products, which all engines share.
#pragma once
#include "sycl/runs_plan.hpp"

namespace onednn_ops::gpu {

struct CountKernel;
struct PlaceKernel;
struct GatherKernel;
struct CombineKernel;
struct GateBackwardKernel;

struct RouteShape {
  // More experts than local memory holds counters for are taken a window at a time.
  static constexpr int kWorkItems = 256, kWindow = 1024;
};

template <class Launcher>
void plan(Launcher& launcher, const Route& p) {
  const Grid grid{p.chunks, RouteShape::kWorkItems};
  if (p.chunks > 1) launcher.template launch<CountKernel>(p, grid);
  launcher.template launch<PlaceKernel>(p, grid);
}

template <class Launcher>
void plan(Launcher& launcher, const Gather& p) {
  launcher.template launch<GatherKernel>(p, grid_for_runs(launcher, p.rows, p.cols));
}

template <class Launcher>
void plan(Launcher& launcher, const Combine& p) {
  launcher.template launch<CombineKernel>(p, grid_for_runs(launcher, p.tokens, p.cols));
}

// A sub-group takes a slot.
template <class Launcher>
void plan(Launcher& launcher, const GateBackward& p) {
  constexpr int kWidestSubGroup = 32;
  launcher.template launch<GateBackwardKernel>(
      p, grid_for_runs(launcher, p.tokens * p.top_k, kWidestSubGroup * RunShape::kRun));
}

}  // namespace onednn_ops::gpu
