// Launches the portable engine, which takes every type, stride and alignment on any device.
#pragma once
#include "common/tiles.hpp"
#include "sycl/launch.hpp"

namespace onednn_ops::gpu::portable {

struct TiledKernel;
struct DecodeKernel;

inline constexpr int kWorkItems = 256;
inline constexpr Tiling<int64_t> kTiled{64, 64}, kDecode{4, 32};

template <class Launcher>
const char* plan(Launcher& launcher, const Product& p, int32_t shape) {
  if (wanted_shape(p, shape, kDecode.rows, 0) == kShapeDecode) {
    launcher.template launch<DecodeKernel>(
        p, {resident_groups(launcher, kDecode.most(p), 8), kWorkItems});
    return "portable:decode";
  }
  launcher.template launch<TiledKernel>(p,
                                        {resident_groups(launcher, kTiled.most(p), 4), kWorkItems});
  return "portable:large";
}

}  // namespace onednn_ops::gpu::portable
