// How every engine's low-precision kernel finishes: from sums that it has laid out in local memory,
// where a block of `out_format` can be read whole.
#pragma once
#include "common/low_precision.hpp"

namespace onednn_ops::gpu {

// Rows [first_row, first_row + Rows) of a tile, and its Cols columns from first_col.
// The code grows with RunLength, and the time that the CPU device takes to compile it far faster.
template <int Rows, int Cols, int RunLength = 2>
struct alignas(16) StagedSums {
  static constexpr int kRun = RunLength;
  static_assert(Cols % kFormatCols == 0);
  float at[Rows][Cols + 4];  // padded, to spread a column over the banks

  // `work_items` call this together, and `barrier()` joins them. It waits before it reads the sums,
  // and again before it lets them be overwritten.
  template <class Index, class Barrier>
  ONEDNN_OPS_INLINE void finish(const Product& p, const Tile<Index>& tile, int first_row,
                                int first_col, int id, int work_items, Barrier barrier) {
    const int rows = lesser(Rows, tile.rows - first_row);
    barrier();
#pragma nounroll
    for (int index = id; index < rows * (Cols / kRun); index += work_items) {
      const int row = unsigned(index) / (Cols / kRun), col = unsigned(index) % (Cols / kRun) * kRun;
      Run<float, kRun> run;
      run.read(&at[row][col]);
      finish_run<Along::kRow, LowPrecision>(p, tile, first_row + row, first_col + col,
                                            run.elements);
      if (p.out_format != kFormatNone) run.write(&at[row][col]);
    }
    barrier();
    if (p.out_format == kFormatNone) return;
#pragma nounroll
    for (int index = id; index < rows * (Cols / kFormatCols); index += work_items) {
      const int row = unsigned(index) / (Cols / kFormatCols);
      const int col = unsigned(index) % (Cols / kFormatCols) * kFormatCols;
      store_formatted(p, tile, first_row + row, first_col + col, &at[row][col]);
    }
    barrier();
  }
};

}  // namespace onednn_ops::gpu
