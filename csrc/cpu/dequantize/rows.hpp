// Runs a dequantizer along the rows of a piece, which has whole steps and at most kPieceSize
// elements.
#pragma once
#include "cpu/dequantize/dequantize.hpp"
#include "cpu/dequantize/dequantizers.hpp"

namespace onednn_ops::cpu {

// Calls `body(row, col, bytes, points, scales)` for each step. The last two are as
// dequantize_step's.
template <int Bits, class Body>
ONEDNN_OPS_INLINE void for_each_step(const Part& piece, Body body) {
  // A row may meet one block more than it would fill.
  float point_buffer[kPieceSize / 8], scale_buffer[kPieceSize / 8];
  const BlockValues points(piece.scaling.zero_point, piece, 0, point_buffer);
  const BlockValues scales(piece.scaling.scale, piece, 1, scale_buffer);
  const auto along = [&](const Blocks& blocks, const float* values) ONEDNN_OPS_INLINE_LAMBDA {
    const int64_t width = block_width(blocks), inside = piece.col & (width - 1);
    return [=, shift = __builtin_ctzll(width)](int64_t j)
               ONEDNN_OPS_INLINE_LAMBDA { return values[(inside + j) >> shift]; };
  };
  const int64_t row_bytes = piece.matrix.row_stride * Bits / 8;
  const int cols = piece.cols, rows = piece.rows;
  const uint8_t* row = piece.bytes(0);
  for (int i = 0; i < rows; ++i, row += row_bytes) {
    const auto point = along(piece.scaling.zero_point, points.of_row(i));
    const auto scale = along(piece.scaling.scale, scales.of_row(i));
    for (int byte = 0; byte < cols * Bits / 8; byte += kCacheLine)
      __builtin_prefetch(row + kMinLines * row_bytes + byte);
    for (int j = 0; j < cols; j += kStep) body(i, j, row + unsigned(j) * Bits / 8, point, scale);
  }
}

template <class Dequantizer>
struct BackInOrder {
  static constexpr int of(int element) {
    int lane = 0;
    while (Dequantizer::element_in(lane) != element) ++lane;
    return lane;
  }
};

// Turns a dequantizer's vector into the values that it stands for.
template <class Dequantizer>
ONEDNN_OPS_INLINE Vec in_order(Vec dequantized) {
  return permute<BackInOrder<Dequantizer>>(dequantized) * Dequantizer::kDivisor;
}

}  // namespace onednn_ops::cpu
