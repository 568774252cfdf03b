// Launches an MoE layer's steps around its products, which all engines share.
#pragma once
#include "sycl/runs_plan.hpp"

namespace onednn_ops::gpu {

struct CountKernel;
struct PlaceKernel;
struct ExpandKernel;
template <class Runs>
struct GatherKernel;
template <class Runs>
struct SpreadKernel;
template <class Runs>
struct CombineKernel;
template <class Runs>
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
  const Grid grid = grid_for_runs(launcher, p.rows, p.cols);
  if (!p.in_rows) return launcher.template launch<ExpandKernel>(p, grid);
  launch_on_runs<GatherKernel>(launcher, p, grid, {p.in, p.out});
}

template <class Launcher>
void plan(Launcher& launcher, const Spread& p) {
  launch_on_runs<SpreadKernel>(launcher, p, grid_for_runs(launcher, p.tokens, p.cols),
                               {p.in, p.out});
}

template <class Launcher>
void plan(Launcher& launcher, const Combine& p) {
  launch_on_runs<CombineKernel>(launcher, p, grid_for_runs(launcher, p.tokens, p.cols),
                                {p.in, p.out});
}

// A sub-group takes a slot.
template <class Launcher>
void plan(Launcher& launcher, const GateBackward& p) {
  constexpr int kWidestSubGroup = 32;
  const Grid grid = grid_for_runs(launcher, p.tokens * p.top_k, kWidestSubGroup * RunShape::kRun);
  launch_on_runs<GateBackwardKernel>(launcher, p, grid,
                                     {p.pre_activation, p.grad, p.grad_pre_activation, p.weighted});
}

}  // namespace onednn_ops::gpu
