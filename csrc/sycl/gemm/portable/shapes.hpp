// The portable engine's tile shapes.
#pragma once
#include "common/tiles.hpp"

namespace onednn_ops::gpu::portable {

inline constexpr int kWorkItems = 256;
inline constexpr Tiling<int64_t> kTiled{64, 64}, kDecode{4, 32};
inline constexpr int kDecodeVector = 8;

}  // namespace onednn_ops::gpu::portable
