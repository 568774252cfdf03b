// Picks an engine for each problem. Each `plan` launches the work and names what ran.
#pragma once
#include "sycl/gradients_plan.hpp"
#include "sycl/hopper/plan.hpp"
#include "sycl/portable/plan.hpp"

namespace onednn_ops::gpu {

template <class Launcher>
const char* plan(Launcher& launcher, const Product& p, const Context& context) {
  if constexpr (Launcher::kCuda) {
    if (context.engine != kEnginePortable && launcher.is_hopper() && hopper::supports(p))
      return hopper::plan(launcher, p, context);
  }
  return portable::plan(launcher, p, context);
}

}  // namespace onednn_ops::gpu
