// Launches the portable engine, which takes every type, stride and alignment on any device.
#pragma once
#include "sycl/launch.hpp"
#include "sycl/portable/arithmetic.hpp"
#include "sycl/portable/shapes.hpp"

namespace onednn_ops::gpu::portable {

template <class Arithmetic>
struct TiledKernel;
template <class Arithmetic>
struct DecodeKernel;

// The decode kernel expands only b, in runs along k that must each lie in one block.
inline bool decodes(const Product& p) {
  const auto suits = [](const Blocks& blocks) {
    return !blocks.values.data || blocks.rows % kDecodeRun == 0;
  };
  return !p.low_precision ||
         (is_float(p.a.type) && !is_scaled(p.a_scaling) && p.ragged != kRaggedDepth &&
          suits(p.b_scaling.scale) && suits(p.b_scaling.zero_point));
}

template <class Kernel, class Launcher>
void launch(Launcher& launcher, const Product& p, Tiling<int64_t> tiling, int per_compute_unit) {
  launcher.template launch<Kernel>(
      p, {resident_groups(launcher, tiling.most(p), per_compute_unit), kWorkItems});
}

template <class Launcher>
const char* plan(Launcher& launcher, const Product& p, int32_t shape) {
  if (wanted_shape(p, shape, kDecode.rows, 0) == kShapeDecode && decodes(p)) {
    if (p.low_precision)
      launch<DecodeKernel<Expanded<float>>>(launcher, p, kDecode, 8);
    else
      launch<DecodeKernel<Floats>>(launcher, p, kDecode, 8);
    return "portable:decode";
  }
  if (!p.low_precision)
    launch<TiledKernel<Floats>>(launcher, p, kTiled, 4);
  else if (p.arithmetic == kInt32)
    launch<TiledKernel<Expanded<int32_t>>>(launcher, p, kTiled, 4);
  else
    launch<TiledKernel<Expanded<float>>>(launcher, p, kTiled, 4);
  return "portable:large";
}

}  // namespace onednn_ops::gpu::portable
