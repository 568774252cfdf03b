// What a low-precision GEMM adds to the epilogue: scales, narrow types, and `out_format`.
//
// An engine hands each vector along a row to finish_vector<Along::kRow, LowPrecision>. With an
// out_format that leaves the results in the vector, and the engine then calls store_formatted for
// each 32 columns.
#pragma once
#include "common/epilogue.hpp"
#include "common/recipes.hpp"
#include "common/scaling.hpp"

namespace onednn_ops {

inline constexpr int kFormatCols = 32;

// float32 would lose an integer sum's low bits, so one that is stored as it is travels as its bits.
ONEDNN_OPS_INLINE float as_sum(const Gemm& p, int32_t sum) {
  return p.exact ? bit_cast<float>(sum) : float(sum);
}
ONEDNN_OPS_INLINE float as_sum(const Gemm&, float sum) { return sum; }

struct LowPrecision {
  static constexpr bool kScales = true;

  template <int N>
  ONEDNN_OPS_INLINE static void load(const Matrix& matrix, int64_t offset, int64_t stride,
                                     int count, float (&values)[N]) {
    load_numbers(matrix, offset, stride, count, values);
  }

  ONEDNN_OPS_INLINE static float load_one(const Matrix& matrix, int64_t offset) {
    return load_number(matrix, offset);
  }

  template <int N>
  ONEDNN_OPS_INLINE static void store(const Gemm& p, int64_t offset, int count,
                                      const float (&values)[N], int64_t stride) {
    Matrix out = p.out;
    if (p.exact) out.type = kFloat32;
    if (p.out_format == kFormatNone) store_numbers(out, offset, count, values, stride);
  }
};

namespace detail {

template <int Block, class Recipe, class Index, class Values>
ONEDNN_OPS_INLINE void store_block(const Gemm& p, const Tile<Index>& tile, int row, int col,
                                   Recipe recipe, Values values) {
  const int count = min(Block, tile.cols - col);
  if (count <= 0) return;
  Range range;
#pragma GCC unroll 1
  for (int i = 0; i < count; ++i) recipe.include(range, values[i]);
  const auto scale = recipe.scale(range);
  const auto encode = recipe.encoder(scale);
  const Index out_row = tile.row + row, out_col = tile.col + col;
  static_cast<uint8_t*>(
      p.out_scales.data)[offset_of(p.out_scales, tile.group, out_row, out_col / Block)] =
      scale.bits;

  constexpr int kPerByte = 8 / Recipe::kBits, kBytes = 4, kVector = kBytes * kPerByte;
  uint8_t* to = static_cast<uint8_t*>(p.out.data) +
                (offset_of(p.out, tile.group, out_row, out_col) >> (kPerByte - 1));
#pragma GCC unroll 1
  for (int done = 0; done < count; done += kVector, to += kBytes) {
    uint32_t word = 0;
    const int length = min(kVector, count - done);
#pragma GCC unroll 1
    for (int i = 0; i < length; ++i) word |= (encode(values[done + i]) & 0xff) << i * Recipe::kBits;
    bit_cast<Vector<uint8_t, kBytes>>(word).write(to, ceil_div(count - done, kPerByte), 1);
  }
}

}  // namespace detail

// Quantizes and stores the kFormatCols results from (row, col) within the tile, which are in
// memory.
template <class Index, class Values>
ONEDNN_OPS_INLINE void store_formatted(const Gemm& p, const Tile<Index>& tile, int row, int col,
                                       Values values) {
  if (row >= tile.rows) return;
  if (p.out_format == kFormatMxFp8) {
    detail::store_block<32>(p, tile, row, col, MxRecipe<E4M3>{}, values);
  } else if (p.out_format == kFormatMxFp8E5M2) {
    detail::store_block<32>(p, tile, row, col, MxRecipe<E5M2>{}, values);
  } else if (p.out_format == kFormatMxFp4) {
    detail::store_block<32>(p, tile, row, col, MxRecipe<E2M1>{}, values);
  } else {
#pragma GCC unroll 1
    for (int half = 0; half < kFormatCols; half += 16)
      detail::store_block<16>(p, tile, row, col + half, NvRecipe{}, values + half);
  }
}

}  // namespace onednn_ops
