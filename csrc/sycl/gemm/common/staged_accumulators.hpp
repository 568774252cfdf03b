// How every engine's low-precision kernel finishes: from accumulators that it has laid out in local
// memory, where a block of `out_format` can be read whole.
#pragma once
#include "common/low_precision.hpp"

namespace onednn_ops::gpu {

// Keep VectorLength small: the CPU device's compile time grows much faster than the code.
template <int Rows, int Cols, int VectorLength = 2>
struct alignas(16) StagedAccumulators {
  static constexpr int kVector = VectorLength;
  static_assert(Cols % kFormatCols == 0);
  float at[Rows][Cols + 4];  // padded, to spread a column over the banks

  // `work_items` call this together, and `barrier()` joins them. It waits before it reads the
  // accumulators, and again before it lets them be overwritten.
  template <class Index, class Barrier>
  ONEDNN_OPS_INLINE void finish(const Gemm& p, const Tile<Index>& tile, int first_row,
                                int first_col, int id, int work_items, Barrier barrier) {
    const int rows = min(Rows, tile.rows - first_row);
    barrier();
#pragma nounroll
    for (int index = id; index < rows * (Cols / kVector); index += work_items) {
      const int row = unsigned(index) / (Cols / kVector),
                col = unsigned(index) % (Cols / kVector) * kVector;
      Vector<float, kVector> vector;
      vector.read(&at[row][col]);
      finish_vector<Along::kRow, LowPrecision>(p, tile, first_row + row, first_col + col,
                                               vector.elements);
      if (p.out_format != kFormatNone) vector.write(&at[row][col]);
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
