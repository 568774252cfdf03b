#include "cpu/gemm/gemm_int32.hpp"

#include "cpu/dequantize/part.hpp"

namespace onednn_ops::cpu::gemm_int32 {
namespace {

constexpr int kSide = 16;

bool has_far_points(const Matrix& matrix, const Blocks& points, int64_t group, Span<int64_t> rows,
                    Span<int64_t> cols) {
  const int32_t like = matrix.type == kInt8 ? kInt8 : kUInt8, least = like == kInt8 ? -128 : 0;
  if (!points.values.data || points.values.type == like) return false;
  const int64_t height = block_height(points), width = block_width(points);
  const int64_t first = block_of(cols.begin, width), last = block_of(cols.end - 1, width);
  for (int64_t i = block_of(rows.begin, height); i <= block_of(rows.end - 1, height); ++i)
    for (int64_t j = first; j <= last; ++j) {
      const int32_t point = load_integer(points.values, offset_of(points.values, group, i, j));
      if (point < least || point > least + 255) return true;
    }
  return false;
}

// The difference wraps, as the accumulators do.
[[gnu::noinline]] void load_row(const Matrix& matrix, const Blocks& points, int64_t group,
                                int64_t row, int64_t col, int count, uint32_t (&values)[kSide]) {
  for (int i = 0; i < kSide; ++i) {
    values[i] = 0;
    if (i >= count) continue;
    float element[1];
    load_numbers(matrix, offset_of(matrix, group, row, col + i), 1, 1, element);
    values[i] = int32_t(element[0]);
    if (points.values.data)
      values[i] -= load_integer(points.values, offset_of(points, group, row, col + i));
  }
}

}  // namespace

bool has_far_points(const Gemm& p, const CpuTile& tile) {
  if (p.arithmetic != kInt32) return false;
  const Span<int64_t> k_size{tile.k, tile.k + tile.k_size};
  for (int i = 0; i < tile.rows; ++i) {
    const int64_t row = row_of_a(p, tile.row + i);
    if (has_far_points(p.a, p.a_scaling.zero_point, tile.group, {row, row + 1}, k_size))
      return true;
  }
  return has_far_points(p.b, p.b_scaling.zero_point, tile.group, k_size,
                        {tile.col, tile.col + tile.cols});
}

void multiply(const Gemm& p, const CpuTile& tile, float* acc_data) {
  const Accumulators acc = Accumulators::zeroed(acc_data, tile);
  for (int64_t k = tile.k; k < tile.k + tile.k_size; k += kSide) {
    const int k_size = min<int64_t>(kSide, tile.k + tile.k_size - k);
    for (int col = 0; col < tile.cols; col += kVector) {
      const int vectors = ceil_div(min(kVector, tile.cols - col), kSide);
      uint32_t a[kSide], b[kVector / kSide][kSide][kSide];
      for (int vector = 0; vector < vectors; ++vector)
        for (int i = 0; i < k_size; ++i)
          load_row(p.b, p.b_scaling.zero_point, tile.group, k + i, tile.col + col + vector * kSide,
                   tile.cols - col - vector * kSide, b[vector][i]);
      for (int row = 0; row < tile.rows; ++row) {
        load_row(p.a, p.a_scaling.zero_point, tile.group, row_of_a(p, tile.row + row), k, k_size,
                 a);
        uint32_t* sum = reinterpret_cast<uint32_t*>(acc.at(row, col));
        for (int vector = 0; vector < vectors; ++vector, sum += kSide)
#pragma GCC unroll 1
          for (int i = 0; i < k_size; ++i) {
            ONEDNN_OPS_EACH_LANE
            for (int j = 0; j < kSide; ++j) sum[j] += a[i] * b[vector][i][j];
          }
      }
    }
  }
  finish(p, tile, 0, 0, tile.rows, tile.cols, acc);
}

}  // namespace onednn_ops::cpu::gemm_int32
