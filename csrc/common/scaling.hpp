// The values that a quantized operand's elements stand for.
#pragma once
#include "common/numbers.hpp"

namespace onednn_ops {

ONEDNN_OPS_INLINE bool is_scaled(const Scaling& scaling) {
  return scaling.scale.values.data || scaling.zero_point.values.data;
}

template <class Index>
ONEDNN_OPS_INLINE Index block_of(Index index, int64_t size) {
  return is_power_of_two(size) ? index >> __builtin_ctzll(size)
                               : divide<int64_t>(index, size).quotient;
}

// Where the value of an element's block is.
ONEDNN_OPS_INLINE int64_t offset_of(const Blocks& blocks, int64_t group, int64_t row, int64_t col) {
  return offset_of(blocks.values, group, block_of(row, blocks.rows), block_of(col, blocks.cols));
}

// The value of each element's block, for a vector of count > 0 elements. `load(matrix, offset)`.
template <bool InOneBlock, class T, int N, class Load>
ONEDNN_OPS_INLINE void load_blocks(const Blocks& blocks, int64_t group, int64_t row, int64_t col,
                                   Along along, int count, T (&values)[N], Load load) {
  const bool down = along == Along::kColumn;
  const int64_t size = down ? blocks.rows : blocks.cols, first = down ? row : col;
  const int64_t stride = down ? blocks.values.row_stride : blocks.values.col_stride;
  const int64_t row_block = block_of(row, blocks.rows), col_block = block_of(col, blocks.cols);
  int64_t offset = offset_of(blocks.values, group, row_block, col_block);
  int64_t left = size - (first - (down ? row_block : col_block) * size);
  if (InOneBlock || left >= min(count, N)) {
    const T value = load(blocks.values, offset);
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) values[i] = value;
    return;
  }
  // The values move down through the array, which a GPU cannot index.
#pragma GCC unroll 1
  for (int done = 0; done < N; ++done) {
    const T value = done < count ? load(blocks.values, offset) : T{};
    if (--left == 0) left = size, offset += stride;
#pragma GCC unroll 64
    for (int i = 0; i + 1 < N; ++i) values[i] = values[i + 1];
    values[N - 1] = value;
  }
}

// (element - zero point) * scale, for a vector that starts at (row, col). T is float, or int32_t
// for integers that have no scale. Values from `count` on are zero, and their memory is not
// touched.
template <bool InOneBlock = false, class T, int N>
ONEDNN_OPS_INLINE void dequantize_vector(const Matrix& matrix, const Scaling& scaling,
                                         int64_t group, int64_t row, int64_t col, Along along,
                                         int count, T (&values)[N]) {
  float elements[N];
  load_numbers(matrix, offset_of(matrix, group, row, col), stride_of(matrix, along), count,
               elements);
  ONEDNN_OPS_EACH_LANE
  for (int i = 0; i < N; ++i) values[i] = T(elements[i]);
  if (count <= 0 || !is_scaled(scaling)) return;

  if (scaling.zero_point.values.data) {
    int32_t points[N];
    load_blocks<InOneBlock>(scaling.zero_point, group, row, col, along, count, points,
                            [](const Matrix& m, int64_t at)
                                ONEDNN_OPS_INLINE_LAMBDA { return load_integer(m, at); });
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) values[i] -= T(points[i]);
  }
  if constexpr (std::is_same_v<T, float>) {
    if (scaling.scale.values.data) {
      float scales[N];
      load_blocks<InOneBlock>(scaling.scale, group, row, col, along, count, scales,
                              [](const Matrix& m, int64_t at)
                                  ONEDNN_OPS_INLINE_LAMBDA { return load_number(m, at); });
      ONEDNN_OPS_EACH_LANE
      for (int i = 0; i < N; ++i) values[i] *= scales[i];
    }
  }
  ONEDNN_OPS_EACH_LANE
  for (int i = 0; i < N; ++i) values[i] = i < count ? values[i] : 0;
}

}  // namespace onednn_ops
