// The GEMM epilogue: bias, residual, activation or gate, and the store, for one short vector of
// float32 accumulators at a time.
#pragma once
#include "common/access.hpp"
#include "common/eltwise.hpp"
#include "common/gate.hpp"
#include "common/tiles.hpp"

namespace onednn_ops {

ONEDNN_OPS_INLINE bool has_epilogue(const Gemm& p) {
  return p.bias.data || p.residual.data || p.pre_activation.data ||
         p.activation.algorithm != kIdentity || p.gate.layout != kGateNone;
}

// Loads and stores for the float epilogue. low_precision.hpp has those for narrow types.
struct FloatsOnly {
  static constexpr bool kScales = false;

  template <int N>
  ONEDNN_OPS_INLINE static void load(const Matrix& matrix, int64_t offset, int64_t stride,
                                     int count, float (&values)[N]) {
    load_vector(matrix, offset, stride, count, values);
  }
  template <int N>
  ONEDNN_OPS_INLINE static void store(const Gemm& p, int64_t offset, int count,
                                      const float (&values)[N], int64_t stride) {
    store_vector(p.out, offset, count, values, stride);
  }
};

// Finishes and stores N accumulators that start at (row, col) within the tile. What lies outside
// the tile is dropped, so the caller needs no mask. XMX leaves each lane a vector along a column.
// Unless a vector along a row has them interleaved, a gate's accumulators wait in `out` for the
// linear term's. The same work-item must bring those later.
template <Along Direction = Along::kRow, class Types = FloatsOnly, int N, class Index>
ONEDNN_OPS_INLINE void finish_vector(const Gemm& p, const Tile<Index>& tile, int row, int col,
                                     float (&acc)[N]) {
  constexpr bool kDown = Direction == Along::kColumn;
  if (row >= tile.rows || col >= tile.cols) return;
  const int count = kDown ? tile.rows - row : tile.cols - col;
  Index column = tile.col + col;
  const auto offset_in = [&](const Matrix& matrix) ONEDNN_OPS_INLINE_LAMBDA {
    return offset_of(matrix, tile.group, tile.row + row, column);
  };
  const auto combine = [&](const Matrix& matrix, auto step) ONEDNN_OPS_INLINE_LAMBDA {
    if (!matrix.data || tile.padding) return;
    float terms[N];
    Types::load(matrix, offset_in(matrix), stride_of(matrix, Direction), count, terms);
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) acc[i] = step(acc[i], terms[i]);
  };
  const auto add = [](float scale) ONEDNN_OPS_INLINE_LAMBDA {
    return [=](float sum, float term) ONEDNN_OPS_INLINE_LAMBDA { return sum + scale * term; };
  };
  // For a matrix that has one value for the whole vector.
  const auto combine_one = [&](const Matrix& matrix, auto step) ONEDNN_OPS_INLINE_LAMBDA {
    if constexpr (Types::kScales) {
      static_assert(!kDown);
      if (!matrix.data || tile.padding) return;
      const float term = Types::load_one(matrix, offset_in(matrix));
      ONEDNN_OPS_EACH_LANE
      for (int i = 0; i < N; ++i) acc[i] = step(acc[i], term);
    }
  };
  if constexpr (Types::kScales) {
    const auto times = [](float sum, float term) ONEDNN_OPS_INLINE_LAMBDA { return sum * term; };
    combine_one(p.sum_scales[kRowScale], times);
    combine_one(p.sum_scales[kTensorScaleOfA], times);
    combine(p.sum_scales[kColumnScale], times);
    combine_one(p.sum_scales[kTensorScaleOfB], times);
  }
  combine(p.bias, add(1));
  combine(p.residual, add(p.residual_scale));
  if (const Matrix& kept = p.pre_activation; kept.data)
    store_vector(kept, offset_in(kept), count, acc, kDown ? kept.row_stride : 1);

  const bool gated = p.gate.layout != kGateNone, interleaved = p.gate.layout == kGateInterleaved;
  const bool paired = interleaved && !kDown;
  const bool waits = gated && !paired && (interleaved ? column % 2 == 0 : column < tiled_cols(p));
  if (gated) column = interleaved ? column >> 1 : waits ? column : column - tiled_cols(p);
  if (!tile.padding && !waits) {
    float linear[N];
    if (paired) {
      float pairs[N];
      __builtin_memcpy(pairs, acc, sizeof(pairs));
      ONEDNN_OPS_EACH_LANE
      for (int i = 0; i < N / 2; ++i) {
        acc[i] = pairs[2 * i], acc[N / 2 + i] = 0;
        linear[i] = pairs[2 * i + 1], linear[N / 2 + i] = 0;
      }
    } else if (gated) {
      __builtin_memcpy(linear, acc, sizeof(linear));
      load_vector(p.out, offset_in(p.out), kDown ? p.out.row_stride : 1, count, acc);
    }
    if (gated) {
      ONEDNN_OPS_EACH_LANE
      for (int i = 0; i < N; ++i) acc[i] = gate_input(p.gate, acc[i]);
    }
    activate(p.activation, acc);
    if (gated) {
      ONEDNN_OPS_EACH_LANE
      for (int i = 0; i < N; ++i) acc[i] *= linear_factor(p.gate, linear[i]);
    }
  }
  combine_one(p.out_scale,
              [](float sum, float term) ONEDNN_OPS_INLINE_LAMBDA { return sum / term; });
  combine_one(p.out_zero_point, add(1));
  if (!paired) return Types::store(p, offset_in(p.out), count, acc, kDown ? p.out.row_stride : 1);
  float results[N / 2];
  __builtin_memcpy(results, acc, sizeof(results));
  store_vector(p.out, offset_in(p.out), count / 2, results);
}

}  // namespace onednn_ops
