// Launches a router's two kernels.
#pragma once
#include "sycl/launch/grid.hpp"

namespace onednn_ops::gpu {

struct RouteKernel;
struct RouteBackwardKernel;

struct RouteShape {
  static constexpr int kWorkItems = 128, kWidestSubGroup = 32;
};

template <class Launcher>
Grid grid_for_tokens(const Launcher& launcher, int64_t tokens) {
  using S = RouteShape;
  const int64_t wanted = ceil_div(tokens, S::kWorkItems / S::kWidestSubGroup);
  return {resident_groups(launcher, wanted, 32), S::kWorkItems};
}

template <class Launcher>
void dispatch(Launcher& launcher, const Route& p) {
  launcher.template launch<RouteKernel>(p, grid_for_tokens(launcher, p.router.tokens));
}

template <class Launcher>
void dispatch(Launcher& launcher, const RouteBackward& p) {
  launcher.template launch<RouteBackwardKernel>(p, grid_for_tokens(launcher, p.router.tokens));
}

}  // namespace onednn_ops::gpu
