// The portable product for few rows, where reading b is the whole cost. A tile is 4x32, so that
// many work-groups share a matrix. Each column's sum is dealt to 8 work-items, which read b
// straight from global memory, and is added up in a fixed order.
#pragma once
#include "common/epilogue.hpp"
#include "sycl/local_memory.hpp"
#include "sycl/portable/plan.hpp"
#include "sycl/schedule.hpp"

namespace onednn_ops::gpu::portable {

struct DecodeKernel {
  static constexpr int kRows = kDecode.rows, kCols = kDecode.cols, kSlices = kWorkItems / kCols;
  static constexpr int kRun = 8;
  Product p;

  [[sycl::reqd_work_group_size(kWorkItems)]] void operator()(sycl::nd_item<1> item) const {
    auto& partial = local_memory<float[kSlices][kRows][kCols + 1]>(item);
    const int id = item.get_local_id(0);
    // Neighbouring work-items read neighbouring memory.
    const bool along_k = p.b.row_stride == 1;
    const int slice = along_k ? id % kSlices : id / kCols;
    const int col = along_k ? id / kSlices : id % kCols;

    for_each_tile(p, kDecode, item, [&](const Tile<int64_t>& tile) ONEDNN_OPS_INLINE_LAMBDA {
      float sums[kRows] = {};
      if (col < tile.cols) multiply(tile, slice, col, sums);
#pragma unroll
      for (int row = 0; row < kRows; ++row) partial[slice][row][col] = sums[row];
      sycl::group_barrier(item.get_group());

      if (id < kRows * kCols / 2) {  // two columns, which an interleaved gate needs together
        const int row = 2 * id / kCols, first = 2 * id % kCols;
        float totals[2] = {};
        for (int s = 0; s < kSlices; ++s)
          totals[0] += partial[s][row][first], totals[1] += partial[s][row][first + 1];
        finish_run(p, tile, row, first, totals);
      }
      sycl::group_barrier(item.get_group());
    });
  }

  ONEDNN_OPS_INLINE void multiply(const Tile<int64_t>& tile, int slice, int col,
                                  float (&sums)[kRows]) const {
    for (int64_t done = slice * kRun; done < tile.depth; done += kSlices * kRun) {
      const int count = lesser<int64_t>(kRun, tile.depth - done);
      const int64_t k = tile.k + done;
      float a[kRun], b[kRun];
      load_run(p.b, offset_of(p.b, tile.group, k, tile.col + col), p.b.row_stride, count, b);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        if (row >= tile.rows) continue;
        load_run(p.a, offset_of(p.a, tile.group, row_of_a(p, tile.row + row), k), p.a.col_stride,
                 count, a);
#pragma unroll
        for (int i = 0; i < kRun; ++i) sums[row] += a[i] * b[i];
      }
    }
  }
};

}  // namespace onednn_ops::gpu::portable
