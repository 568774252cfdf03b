// The product for operands of any type, layout and scaling.
#include "common/scaling.hpp"
#include "cpu/sums.hpp"

namespace onednn_ops::cpu {
namespace {

template <class T, class Sum>
void multiply(const Product& p, const CpuTile& tile, Sums sums) {
  constexpr int kSide = 16;
  for (int64_t k = 0; k < tile.depth; k += kSide) {
    const int depth = lesser<int64_t>(kSide, tile.depth - k);
    T a[192][kSide];
    for (int i = 0; i < tile.rows; ++i)
      expand_run(p.a, p.a_scaling, tile.group, row_of_a(p, tile.row + i), tile.k + k, Along::kRow,
                 depth, a[i]);
    for (int col = 0; col < tile.cols; col += kSide) {
      T b[kSide][kSide];
      for (int i = 0; i < depth; ++i)
        expand_run(p.b, p.b_scaling, tile.group, tile.k + k + i, tile.col + col, Along::kRow,
                   tile.cols - col, b[i]);
      for (int row = 0; row < tile.rows; ++row) {
        Sum* const sum = reinterpret_cast<Sum*>(sums.at(row, col));
        for (int i = 0; i < depth; ++i)
          for (int j = 0; j < kSide; ++j) sum[j] += Sum(a[row][i]) * Sum(b[i][j]);
      }
    }
  }
}

}  // namespace

void multiply_any(const Product& p, const CpuTile& tile, float* sums_data) {
  const Sums sums{sums_data, Sums::pitch_for(tile.cols)};
  __builtin_memset(sums.data, 0, sizeof(float) * tile.rows * sums.pitch);
  if (p.arithmetic == kInt32)
    multiply<int32_t, uint32_t>(p, tile, sums);
  else
    multiply<float, float>(p, tile, sums);
  finish(p, tile, 0, 0, tile.rows, tile.cols, sums);
}

}  // namespace onednn_ops::cpu
