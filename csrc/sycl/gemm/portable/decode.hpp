// The portable GEMM for few rows, where reading b is the whole cost. A tile is 4x32, so that
// many work-groups share a matrix. Each column's sum is dealt to 8 work-items, which read b
// straight from global memory, and is added up in a fixed order.
#pragma once
#include "sycl/gemm/common/schedule.hpp"
#include "sycl/gemm/common/staged_accumulators.hpp"
#include "sycl/gemm/portable/arithmetic.hpp"
#include "sycl/gemm/portable/shapes.hpp"
#include "sycl/local_memory.hpp"

namespace onednn_ops::gpu::portable {

template <class Arithmetic>
struct DecodeKernel {
  static constexpr int kRows = kDecode.rows, kCols = kDecode.cols, kSlices = kWorkItems / kCols;
  static constexpr int kVector = kDecodeVector;
  struct Memory {
    float partial[kSlices][kRows][kCols + 1];
    StagedAccumulators<kRows, kCols> acc;
  };
  Gemm p;

  [[sycl::reqd_work_group_size(kWorkItems)]] void operator()(sycl::nd_item<1> item) const {
    Memory& memory = local_memory<Memory>(item);
    const int id = item.get_local_id(0);
    // Neighbouring work-items read neighbouring memory.
    const bool along_k = p.b.row_stride == 1;
    const int slice = along_k ? id % kSlices : id / kCols;
    const int col = along_k ? id / kSlices : id % kCols;
    const auto barrier = [&]() ONEDNN_OPS_INLINE_LAMBDA { sycl::group_barrier(item.get_group()); };

    for_each_tile(p, kDecode, item, [&](const Tile<int64_t>& tile) ONEDNN_OPS_INLINE_LAMBDA {
      float acc[kRows] = {};
      if (col < tile.cols) multiply(tile, slice, col, acc);
#pragma unroll
      for (int row = 0; row < kRows; ++row) memory.partial[slice][row][col] = acc[row];
      barrier();

      if (id < kRows * kCols / 2) {  // two columns, which an interleaved gate needs together
        const int row = 2 * id / kCols, first = 2 * id % kCols;
        float totals[2] = {};
        for (int s = 0; s < kSlices; ++s)
#pragma unroll
          for (int i = 0; i < 2; ++i) totals[i] += memory.partial[s][row][first + i];
        if constexpr (Arithmetic::kLowPrecision) {
#pragma unroll
          for (int i = 0; i < 2; ++i) memory.acc.at[row][first + i] = totals[i];
        } else {
          finish_vector(p, tile, row, first, totals);
        }
      }
      if constexpr (Arithmetic::kLowPrecision)
        memory.acc.finish(p, tile, 0, 0, id, kWorkItems, barrier);
      else
        barrier();
    });
  }

  ONEDNN_OPS_INLINE void multiply(const Tile<int64_t>& tile, int slice, int col,
                                  float (&acc)[kRows]) const {
    for (int64_t done = slice * kVector; done < tile.k_size; done += kSlices * kVector) {
      const int count = min<int64_t>(kVector, tile.k_size - done);
      const int64_t k = tile.k + done;
      float a[kVector], b[kVector];
      Arithmetic::load(p.b, p.b_scaling, tile.group, k, tile.col + col, Along::kColumn, count, b);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        if (row >= tile.rows) continue;
        Floats::load(p.a, {}, tile.group, row_of_a(p, tile.row + row), k, Along::kRow, count, a);
#pragma unroll
        for (int i = 0; i < kVector; ++i) acc[row] += a[i] * b[i];
      }
    }
  }
};

}  // namespace onednn_ops::gpu::portable
