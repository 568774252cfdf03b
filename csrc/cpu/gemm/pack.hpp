// Copies a block of an operand to float32 scratch, in the order that a micro-kernel reads it.
#pragma once
#include "cpu/dequantize/part.hpp"
#include "cpu/simd/shuffles.hpp"

namespace onednn_ops::cpu {

// Where the elements of part of one matrix of a stack lie.
struct Block {
  const char* data;
  int32_t type;
  int64_t row_stride, col_stride;
  int rows, cols;
  const int32_t* picked = nullptr;  // if not null, the block's rows are these rows of `data`

  Block(const Matrix& matrix, int64_t group, int64_t row, int64_t col, int rows, int cols)
      : data(static_cast<const char*>(matrix.data) +
             (offset_of(matrix, group, row, col) * bits_of(matrix.type) >> 3)),
        type(matrix.type),
        row_stride(matrix.row_stride),
        col_stride(matrix.col_stride),
        rows(rows),
        cols(cols) {}
  explicit Block(const Part& part)
      : Block(part.matrix, part.group, part.picked ? 0 : part.row, part.col, part.rows, part.cols) {
    if (part.picked) picked = part.picked + part.row;
  }
  Block(float* values, int pitch, int rows, int cols)
      : Block({values, 0, pitch, 1, kFloat32}, 0, 0, 0, rows, cols) {}

  // For one that has no picked rows.
  Block transposed() const {
    Block block = *this;
    std::swap(block.row_stride, block.col_stride);
    std::swap(block.rows, block.cols);
    return block;
  }

  template <class T>
  ONEDNN_OPS_INLINE const T* row(int index) const {
    return reinterpret_cast<const T*>(data) + (picked ? picked[index] : index) * row_stride;
  }
};

// Panels of `Width` columns, one after the other. A panel's rows are `Pitch` floats apart.
// Packing may write up to the next multiple of 2 * kLanes rows, and of kLanes columns.
template <int Width, int Pitch, int PanelRows>
struct Panels {
  static_assert(Width % kLanes == 0 && PanelRows % (2 * kLanes) == 0);
  static constexpr int kPitch = Pitch;
  // The extra line keeps the same row of different panels out of one cache set.
  static constexpr int kPanelFloats = PanelRows * Pitch + kCacheLine / sizeof(float);
  float* data;

  ONEDNN_OPS_INLINE float* at(int row, unsigned col) const {
    return data + col / Width * kPanelFloats + row * Pitch + col % Width;
  }
};

template <class T, class Layout>
void pack_dense_rows(const Block& block, Layout to) {
  const int whole = block.cols / kLanes * kLanes;
  for (int row = 0; row < block.rows; ++row) {
    const T* from = block.row<T>(row);
#pragma GCC unroll 4
    for (int col = 0; col < whole; col += kLanes) store(to.at(row, col), load(from + col));
    if (whole < block.cols) store(to.at(row, whole), load(from + whole, block.cols - whole));
  }
}

template <class T, class Layout>
void pack_dense_cols(const Block& block, Layout to) {
  const int64_t stride = block.col_stride;
  const int rows = block.rows;
  for (int col = 0; col < block.cols; col += kLanes) {
    const T* from = reinterpret_cast<const T*>(block.data) + col * stride;
    const int cols = min(kLanes, block.cols - col);
    int row = 0;
    if constexpr (std::is_same_v<T, BFloat16>) {
      // Transposing pairs and splitting them afterwards halves the shuffles.
      for (; cols == kLanes && row + 2 * kLanes <= rows; row += 2 * kLanes) {
        Vec v[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) v[i] = load_bits(from + i * stride + row);
        transpose(v);
        float* out = to.at(row, col);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          store(out + 2 * i * Layout::kPitch, Vec(Words(v[i]) << 16));
          store(out + (2 * i + 1) * Layout::kPitch, Vec(Words(v[i]) & 0xffff0000));
        }
      }
    }
    const auto square = [&](auto load_col) ONEDNN_OPS_INLINE_LAMBDA {
      Vec v[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) v[i] = load_col(i);
      transpose(v);
      float* out = to.at(row, col);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(out + i * Layout::kPitch, v[i]);
    };
    for (; cols == kLanes && row + kLanes <= rows; row += kLanes)
      square([&](int i) ONEDNN_OPS_INLINE_LAMBDA { return load(from + i * stride + row); });
    for (; row < rows; row += kLanes) {
      Vec edge[kLanes] = {};
      for (int i = 0; i < cols; ++i) edge[i] = load(from + i * stride + row, rows - row);
      square([&](int i) ONEDNN_OPS_INLINE_LAMBDA { return edge[i]; });
    }
  }
}

template <class T, class Layout>
void pack_strided(const Block& block, Layout to) {
  for (int row = 0; row < block.rows; ++row)
    for (int col = 0; col < ceil_div(block.cols, kLanes) * kLanes; ++col)
      *to.at(row, col) = col < block.cols ? widen(block.row<T>(row)[col * block.col_stride]) : 0.f;
}

// Columns up to the next multiple of kLanes are set to zero.
template <class Layout>
void pack(const Block& block, Layout to) {
  with_float_type(block.type, [&](auto type) {
    using T = decltype(type);
    if (block.col_stride == 1)
      pack_dense_rows<T>(block, to);
    else if (block.row_stride == 1 && !block.picked)
      pack_dense_cols<T>(block, to);
    else
      pack_strided<T>(block, to);
  });
}

}  // namespace onednn_ops::cpu
