// The low-precision epilogue. It is much code, so it is compiled once and apart.
#include "common/low_precision.hpp"
#include "cpu/sums.hpp"

namespace onednn_ops::cpu {

void finish_low_precision(const Product& p, const CpuTile& tile, int row, int col, int rows,
                          int cols, Sums sums) {
  static_assert(kRun % kFormatCols == 0);
  for (int i = 0; i < rows; ++i) {
    if (p.arithmetic == kInt32) {
      float* const first = sums.at(i, 0);
      for (int j = 0; j < cols; ++j) first[j] = as_sum(p, bit_cast<int32_t>(first[j]));
    }
    for_each_run(cols, [&](int j, auto length) ONEDNN_OPS_INLINE_LAMBDA {
      finish_run<Along::kRow, LowPrecision>(p, tile, row + i, col + j,
                                            *reinterpret_cast<float (*)[length]>(sums.at(i, j)));
    });
    if (p.out_format == kFormatNone) continue;
    for (int j = 0; j < cols; j += kFormatCols)
      store_formatted(p, tile, row + i, col + j, sums.at(i, j));
  }
}

}  // namespace onednn_ops::cpu
