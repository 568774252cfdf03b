#include "cpu/dequantize/dequantize.hpp"

#include <algorithm>

#include "cpu/dequantize/rows.hpp"

namespace onednn_ops::cpu {
namespace {

// Each widens 2 * kLanes dense numbers.
template <class T>
ONEDNN_OPS_INLINE void widen_two(const T* from, Vec (&to)[2]) {
  for (int i = 0; i < 2; ++i, from += kLanes) {
    if constexpr (std::is_same_v<T, int32_t>) {
      to[i] = to_floats(Ints(load_bits(from)));
    } else if constexpr (std::is_integral_v<T>) {
      to[i] = to_floats(load_integers(from));
    } else {
      to[i] = load(from);
    }
  }
}
ONEDNN_OPS_INLINE void widen_two(const E8M0* from, Vec (&to)[2]) {
  for (int i = 0; i < 2; ++i) {
    const Ints codes = load_integers(&from[i * kLanes].bits);
    // As in widen(E8M0).
    to[i] = Vec(Words(codes) << 23 | (Words(((codes + 1) & 0xfe) == 0) & 1 << 22));
  }
}
template <class Dequantizer, class T>
ONEDNN_OPS_INLINE void dequantize_two(const T* from, Vec (&to)[2]) {
  Dequantizer(0, Dequantizer::kDivisor)(&from->bits, to);
}
ONEDNN_OPS_INLINE void widen_two(const Float8E4M3* from, Vec (&to)[2]) {
  dequantize_two<Float8Dequantizer<Float8E4M3, true>>(from, to);
}
ONEDNN_OPS_INLINE void widen_two(const Float8E5M2* from, Vec (&to)[2]) {
  dequantize_two<Float8Dequantizer<Float8E5M2, false>>(from, to);
}

// `rows` vectors of `count` numbers of any type. Of an int64, the low half.
[[gnu::noinline]] void widen_vectors(Matrix matrix, int64_t offset, int rows, int count, float* to,
                                     int pitch) {
  if (is_4_bit(matrix.type)) {
    for (int row = 0; row < rows; ++row)
      for (int i = 0; i < count; ++i) {
        float value[1];
        load_numbers(matrix, offset + offset_of(matrix, 0, row, i), 1, 1, value);
        to[row * pitch + i] = value[0];
      }
    return;
  }
  if (matrix.type == kInt64) offset *= 2, matrix.row_stride *= 2, matrix.col_stride *= 2;
  with_type(matrix.type, [&](auto type) ONEDNN_OPS_INLINE_LAMBDA {
    using T = decltype(type);
    const T* from = static_cast<const T*>(matrix.data) + offset;
    const auto widen_dense = [](const T* from, float* to) ONEDNN_OPS_INLINE_LAMBDA {
      Vec values[2];
      widen_two(from, values);
      store(to, values[0]), store(to + kLanes, values[1]);
    };
    for (int row = 0; row < rows; ++row, from += matrix.row_stride, to += pitch) {
      int i = 0;
      if (matrix.col_stride == 1)
        for (; i + 2 * kLanes <= count; i += 2 * kLanes) widen_dense(from + i, to + i);
#pragma omp simd if (false)
      for (int rest = i; rest < count; ++rest) to[rest] = widen(from[rest * matrix.col_stride]);
    }
  });
}

// Replaces each element with `step(element, its block's value)`.
template <class Step>
void apply(const Blocks& blocks, const Part& piece, float* to, int pitch, Step step) {
  if (!blocks.values.data) return;
  float buffer[kPieceSize];
  const BlockValues values(blocks, piece, 0, buffer);
  const int64_t width = block_width(blocks), inside = piece.col % width;
  for (int i = 0; i < piece.rows; ++i, to += pitch) {
    const float* value = values.of_row(i);
    if (width == 1) {
      for (int j = 0; j < piece.cols; ++j) to[j] = step(to[j], value[j]);
      continue;
    }
    for (int j = 0; j < piece.cols;) {
      const int end = j + min<int64_t>(piece.cols - j, j ? width : width - inside);
      for (const float its_value = *value++; j < end; ++j) to[j] = step(to[j], its_value);
    }
  }
}

void apply_scales(const Part& piece, float* to, int pitch) {
  apply(piece.scaling.scale, piece, to, pitch, [](float x, float scale) { return x * scale; });
}

void apply_scaling(const Part& piece, float* to, int pitch) {
  apply(piece.scaling.zero_point, piece, to, pitch, [](float x, float point) { return x - point; });
  apply_scales(piece, to, pitch);
}

template <class Dequantizer>
void dequantize_next(const Part& piece, float* to, int pitch) {
  for_each_step<Dequantizer::kBits>(piece, [=](int row, int col, const uint8_t* bytes, auto points,
                                               auto scales) ONEDNN_OPS_INLINE_LAMBDA {
    dequantize_step<Dequantizer>(bytes, col, points, scales,
                                 [&](int at, Vec value) ONEDNN_OPS_INLINE_LAMBDA {
                                   store(to + row * pitch + col + at, in_order<Dequantizer>(value));
                                 });
  });
}

}  // namespace

BlockValues::BlockValues(const Blocks& blocks, const Part& part, float absent, float* to)
    : values_(to), height_(block_height(blocks)), rows_before_(0), pitch_(0) {
  to[0] = absent;
  if (!blocks.values.data) return;
  const int64_t width = block_width(blocks);
  const int64_t first_row = block_of(part.row, height_), first_col = block_of(part.col, width);
  const int rows = block_of(part.row + part.rows - 1, height_) - first_row + 1;
  rows_before_ = part.row - first_row * height_;
  pitch_ = block_of(part.col + part.cols - 1, width) - first_col + 1;

  Matrix values = blocks.values;
  const int64_t offset = offset_of(values, part.group, first_row, first_col);
  if (pitch_ == 1) values.col_stride = values.row_stride;
  if (values.row_stride == pitch_ * values.col_stride)
    widen_vectors(values, offset, 1, rows * pitch_, to, 0);
  else
    widen_vectors(values, offset, rows, pitch_, to, pitch_);
}

void dequantize(const Part& piece, float* to, int pitch) {
  if (piece.picked) {
    for (int i = 0; i < piece.rows; ++i) {
      Part row = piece.piece(i, 0, 1, piece.cols);
      row.row = piece.matrix_row(i), row.picked = nullptr;
      dequantize(row, to + i * pitch, pitch);
    }
    return;
  }
  const int dequantized = has_dequantizer(piece) ? piece.cols / kStep * kStep : 0;
  const bool scales = dequantized && dequantizer_applies_scales(piece);
  if (dequantized) {
    Part steps = piece.piece(0, 0, piece.rows, dequantized);
    if (!scales) steps.scaling = {};
    with_dequantizer(steps, [&](auto* dequantizer) {
      dequantize_next<std::remove_pointer_t<decltype(dequantizer)>>(steps, to, pitch);
    });
  }
  if (dequantized < piece.cols)
    widen_vectors(piece.matrix,
                  offset_of(piece.matrix, piece.group, piece.row, piece.col + dequantized),
                  piece.rows, piece.cols - dequantized, to + dequantized, pitch);
  if (const int scaled = scales ? dequantized : 0; scaled < piece.cols)
    apply_scaling(piece.piece(0, scaled, piece.rows, piece.cols), to + scaled, pitch);
}

void broadcast_scales(const Part& piece, float* to) {
  std::fill_n(to, piece.cols, 1.f);
  apply_scales(piece.piece(0, 0, 1, piece.cols), to, 0);
}

}  // namespace onednn_ops::cpu
