// Picks an engine for each problem. Each `dispatch` launches the work, and a GEMM's names what ran.
#pragma once
#include "sycl/gemm/hopper/packed_launch.hpp"
#include "sycl/gemm/portable/launch.hpp"
#include "sycl/ops/gradients_launch.hpp"
#include "sycl/ops/moe_launch.hpp"
#include "sycl/ops/prelu_launch.hpp"
#include "sycl/ops/quantize/launch.hpp"
#include "sycl/ops/route_launch.hpp"

namespace onednn_ops::gpu {

template <class Launcher>
const char* dispatch(Launcher& launcher, const Gemm& p, int32_t engine, int32_t shape) {
  if constexpr (Launcher::kCuda) {
    if (engine != kEnginePortable && launcher.is_hopper()) {
      if (hopper::supports(p)) return hopper::dispatch(launcher, p, shape);
      if (hopper::supports_packed(p)) return hopper::dispatch_packed(launcher, p, shape);
    }
  }
  return portable::dispatch(launcher, p, shape);
}

}  // namespace onednn_ops::gpu
