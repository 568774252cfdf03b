// Launches the portable engine, which takes every type, stride and alignment on any device.
#pragma once
#include "common/tiles.hpp"
#include "sycl/launch.hpp"
#include "sycl/portable/arithmetic.hpp"

namespace onednn_ops::gpu::portable {

template <class Arithmetic>
struct TiledKernel;
template <class Arithmetic>
struct DecodeKernel;

inline constexpr int kWorkItems = 256;
inline constexpr Tiling<int64_t> kTiled{64, 64}, kDecode{4, 32};

template <class Arithmetic, class Launcher>
const char* plan_for(Launcher& launcher, const Product& p, int32_t shape) {
  if (wanted_shape(p, shape, kDecode.rows, 0) == kShapeDecode) {
    launcher.template launch<DecodeKernel<Arithmetic>>(
        p, {resident_groups(launcher, kDecode.most(p), 8), kWorkItems});
    return "portable:decode";
  }
  launcher.template launch<TiledKernel<Arithmetic>>(
      p, {resident_groups(launcher, kTiled.most(p), 4), kWorkItems});
  return "portable:large";
}

template <class Launcher>
const char* plan(Launcher& launcher, const Product& p, int32_t shape) {
  if (!p.low_precision) return plan_for<Floats>(launcher, p, shape);
  if (p.arithmetic == kInt32) return plan_for<Expanded<int32_t>>(launcher, p, shape);
  return plan_for<Expanded<float>>(launcher, p, shape);
}

}  // namespace onednn_ops::gpu::portable
