// Part of an operand of any type, with its scaling.
#pragma once
#include <utility>

#include "common/scaling.hpp"
#include "common/tiles.hpp"

namespace onednn_ops::cpu {

// The size of a block that covers a whole dimension.
inline constexpr int64_t kWhole = int64_t{1} << 62;

inline int64_t block_height(const Blocks& blocks) {
  return blocks.values.data && blocks.values.row_stride ? blocks.rows : kWhole;
}
inline int64_t block_width(const Blocks& blocks) {
  return blocks.values.data && blocks.values.col_stride ? blocks.cols : kWhole;
}

struct Part {
  Matrix matrix;
  Scaling scaling;
  int64_t group, row, col;
  int rows, cols;
  const int32_t* picked;  // if not null, row i stands for row picked[i] of the matrix

  // Both start at `k` within the tile.
  static Part of_a(const Gemm& p, const Tile<int64_t>& tile, int64_t k, int k_size) {
    return {p.a, p.a_scaling, tile.group, tile.row, tile.k + k, tile.rows, k_size, p.a_rows};
  }
  static Part of_b(const Gemm& p, const Tile<int64_t>& tile, int64_t k, int k_size) {
    return {p.b, p.b_scaling, tile.group, tile.k + k, tile.col, k_size, tile.cols, nullptr};
  }

  bool is_plain() const { return is_float(matrix.type) && !is_scaled(scaling); }
  bool has_dense_cols() const {
    return matrix.col_stride != 1 && matrix.row_stride == 1 && !picked;
  }

  int64_t matrix_row(int i) const { return picked ? picked[row + i] : row + i; }
  // The byte that holds the first element of row i.
  const uint8_t* bytes(int i) const {
    return static_cast<const uint8_t*>(matrix.data) +
           (offset_of(matrix, group, matrix_row(i), col) * bits_of(matrix.type) >> 3);
  }

  // What there is of `height` x `width` elements from (i, j).
  Part piece(int i, int j, int height, int width) const {
    return {matrix, scaling, group, row + i, col + j, min(height, rows - i), min(width, cols - j),
            picked};
  }

  // For one that has no picked rows.
  Part transposed() const {
    Part part{matrix, scaling, group, col, row, cols, rows, nullptr};
    std::swap(part.matrix.row_stride, part.matrix.col_stride);
    for (Blocks* blocks : {&part.scaling.zero_point, &part.scaling.scale}) {
      std::swap(blocks->values.row_stride, blocks->values.col_stride);
      std::swap(blocks->rows, blocks->cols);
    }
    return part;
  }
};

}  // namespace onednn_ops::cpu
