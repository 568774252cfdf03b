// What the low-precision kernels' fused stores apply to a column's accumulators.
#pragma once
#include "common/access.hpp"
#include "common/tiles.hpp"

namespace onednn_ops::gpu::hopper {

// They are loaded before the accumulators are worked out, which hides the wait.
struct ColumnTerms {
  float scale = 1, tensor_scale = 1, bias = 0;

  ONEDNN_OPS_INLINE void load(const Gemm& p, const Tile<int32_t>& tile, int col) {
    const auto load = [&](const Matrix& matrix, float& value) ONEDNN_OPS_INLINE_LAMBDA {
      if (matrix.data && !tile.padding)
        value = load_one(matrix, offset_of(matrix, tile.group, 0, col));
    };
    load(p.sum_scales[kColumnScale], scale);
    load(p.sum_scales[kTensorScaleOfB], tensor_scale);
    load(p.bias, bias);
  }

  ONEDNN_OPS_INLINE float apply(float sum) const { return sum * (scale * tensor_scale) + bias; }
};

}  // namespace onednn_ops::gpu::hopper
