// Turns a quantized operand into float32, a piece at a time that fits the L1 cache.
#pragma once
#include "cpu/gemm/pack.hpp"

namespace onednn_ops::cpu {

// The most elements of a piece. Long lines stream best, and many lines suit a transposition.
inline constexpr int kPieceSize = 4096, kMinLines = 8, kMaxLines = 32;

// The scales or the zero points of the blocks that a part meets, as dense floats.
class BlockValues {
 public:
  // `to` has room for a value for each block. Where there are no blocks, all are `absent`.
  BlockValues(const Blocks& blocks, const Part& part, float absent, float* to);

  ONEDNN_OPS_INLINE const float* of_row(int i) const {
    return values_ + block_of(rows_before_ + i, height_) * pitch_;
  }
  int pitch() const { return pitch_; }

 private:
  const float* values_;
  int64_t height_, rows_before_;
  int pitch_;
};

// Writes the values that a piece stands for.
void dequantize(const Part& piece, float* to, int pitch);

// Writes the scale of each element of a piece's first row.
void broadcast_scales(const Part& piece, float* to);

// Calls `body(block, row, col)` with floats for each piece of a part, and that piece's place in it.
// A piece is `lines` long across the dimension that is dense in memory, and keeps that one dense.
template <class Body>
void for_each_dequantized(const Part& part, int lines, Body body) {
  constexpr int kPadding = kCacheLine / sizeof(float);
  alignas(kCacheLine) float values[kPieceSize + kMaxLines * kPadding];
  const int length = kPieceSize / lines, pitch = length + kPadding;
  const bool down = part.has_dense_cols();
  const Part whole = down ? part.transposed() : part;
  for (int i = 0; i < whole.rows; i += lines)
    for (int j = 0; j < whole.cols; j += length) {
      const Part piece = whole.piece(i, j, lines, length);
      dequantize(piece, values, pitch);
      const Block block(values, pitch, piece.rows, piece.cols);
      body(down ? block.transposed() : block, down ? j : i, down ? i : j);
    }
}

// As `pack`, for any operand.
template <class Layout>
void pack_values(const Part& part, Layout to) {
  if (part.is_plain()) return pack(Block(part), to);
  for_each_dequantized(part, kMaxLines, [&](const Block& block, int row, int col) {
    pack(block, Layout{to.at(row, col)});
  });
}

}  // namespace onednn_ops::cpu
