// Launches the portable engine, which takes every type, stride and alignment on any device.
#pragma once
#include "sycl/gemm/portable/arithmetic.hpp"
#include "sycl/gemm/portable/shapes.hpp"
#include "sycl/launch/grid.hpp"

namespace onednn_ops::gpu::portable {

template <class Arithmetic>
struct TiledKernel;
template <class Arithmetic>
struct DecodeKernel;

// The decode kernel dequantizes only b, in vectors along k that must each lie in one block.
inline bool decodes(const Gemm& p) {
  const auto suits = [](const Blocks& blocks) {
    return !blocks.values.data || blocks.rows % kDecodeVector == 0;
  };
  return !p.low_precision ||
         (is_float(p.a.type) && !is_scaled(p.a_scaling) && p.ragged != kRaggedK &&
          suits(p.b_scaling.scale) && suits(p.b_scaling.zero_point));
}

template <class Kernel, class Launcher>
void launch(Launcher& launcher, const Gemm& p, Tiling<int64_t> tiling, int per_compute_unit) {
  launcher.template launch<Kernel>(
      p, {resident_groups(launcher, tiling.max_tiles(p), per_compute_unit), kWorkItems});
}

template <class Launcher>
const char* dispatch(Launcher& launcher, const Gemm& p, int32_t shape) {
  if (wanted_shape(p, shape, kDecode.rows, 0) == kShapeDecode && decodes(p)) {
    if (p.low_precision)
      launch<DecodeKernel<Dequantized<float>>>(launcher, p, kDecode, 8);
    else
      launch<DecodeKernel<Floats>>(launcher, p, kDecode, 8);
    return "portable:decode";
  }
  if (!p.low_precision)
    launch<TiledKernel<Floats>>(launcher, p, kTiled, 4);
  else if (p.arithmetic == kInt32)
    launch<TiledKernel<Dequantized<int32_t>>>(launcher, p, kTiled, 4);
  else
    launch<TiledKernel<Dequantized<float>>>(launcher, p, kTiled, 4);
  return "portable:large";
}

}  // namespace onednn_ops::gpu::portable
