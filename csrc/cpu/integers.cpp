#include "cpu/integers.hpp"

#include "cpu/part.hpp"

namespace onednn_ops::cpu::integers {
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

// The difference wraps, as the sums do.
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

bool has_far_points(const Product& p, const CpuTile& tile) {
  if (p.arithmetic != kInt32) return false;
  const Span<int64_t> depth{tile.k, tile.k + tile.depth};
  for (int i = 0; i < tile.rows; ++i) {
    const int64_t row = row_of_a(p, tile.row + i);
    if (has_far_points(p.a, p.a_scaling.zero_point, tile.group, {row, row + 1}, depth)) return true;
  }
  return has_far_points(p.b, p.b_scaling.zero_point, tile.group, depth,
                        {tile.col, tile.col + tile.cols});
}

void multiply(const Product& p, const CpuTile& tile, float* sums_data) {
  const Sums sums = Sums::zeroed(sums_data, tile);
  for (int64_t k = tile.k; k < tile.k + tile.depth; k += kSide) {
    const int depth = lesser<int64_t>(kSide, tile.k + tile.depth - k);
    for (int col = 0; col < tile.cols; col += kRun) {
      const int runs = ceil_div(lesser(kRun, tile.cols - col), kSide);
      uint32_t a[kSide], b[kRun / kSide][kSide][kSide];
      for (int run = 0; run < runs; ++run)
        for (int i = 0; i < depth; ++i)
          load_row(p.b, p.b_scaling.zero_point, tile.group, k + i, tile.col + col + run * kSide,
                   tile.cols - col - run * kSide, b[run][i]);
      for (int row = 0; row < tile.rows; ++row) {
        load_row(p.a, p.a_scaling.zero_point, tile.group, row_of_a(p, tile.row + row), k, depth, a);
        uint32_t* sum = reinterpret_cast<uint32_t*>(sums.at(row, col));
        for (int run = 0; run < runs; ++run, sum += kSide)
#pragma GCC unroll 1
          for (int i = 0; i < depth; ++i) {
            ONEDNN_OPS_EACH_LANE
            for (int j = 0; j < kSide; ++j) sum[j] += a[i] * b[run][i][j];
          }
      }
    }
  }
  finish(p, tile, 0, 0, tile.rows, tile.cols, sums);
}

}  // namespace onednn_ops::cpu::integers
