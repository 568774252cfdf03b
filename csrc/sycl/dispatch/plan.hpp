// Picks an engine for each problem. Each `plan` launches the work, and a product's names what ran.
#pragma once
#include "sycl/gradients_plan.hpp"
#include "sycl/hopper/packed_plan.hpp"
#include "sycl/moe_plan.hpp"
#include "sycl/portable/plan.hpp"
#include "sycl/prelu_plan.hpp"
#include "sycl/quantize/plan.hpp"

namespace onednn_ops::gpu {

template <class Launcher>
const char* plan(Launcher& launcher, const Product& p, int32_t engine, int32_t shape) {
  if constexpr (Launcher::kCuda) {
    if (engine != kEnginePortable && launcher.is_hopper()) {
      if (hopper::supports(p)) return hopper::plan(launcher, p, shape);
      if (hopper::supports_packed(p)) return hopper::plan_packed(launcher, p, shape);
    }
  }
  return portable::plan(launcher, p, shape);
}

}  // namespace onednn_ops::gpu
