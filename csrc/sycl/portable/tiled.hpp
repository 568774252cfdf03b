// The portable product: 64x64 tiles through local memory, 4x4 sums for each work-item.
// Operands are widened as they are staged, so one kernel serves every type, stride and alignment.
#pragma once
#include "common/epilogue.hpp"
#include "sycl/local_memory.hpp"
#include "sycl/portable/plan.hpp"
#include "sycl/schedule.hpp"

namespace onednn_ops::gpu::portable {

struct TiledKernel {
  static constexpr int kSide = kTiled.rows, kStep = 16, kRun = 4;
  static_assert(kTiled.cols == kSide && kSide * kStep == kWorkItems * kRun);
  struct alignas(16) Stage {
    float at[kStep][kSide + kRun];  // padded, to spread transposing writes over the banks
  };

  // One work-item's share of staging an operand: a run along whichever dimension is dense.
  struct Loader {
    const Matrix& matrix;
    int64_t offset, stride, k_stride;
    int side, k, sides_left;
    bool along_k;

    // Side i is line first + i of the matrix, or the one that `picked` names there.
    ONEDNN_OPS_INLINE Loader(const Matrix& matrix, int64_t origin, int64_t side_stride,
                             int64_t k_stride, int64_t first, int sides, const int32_t* picked,
                             int id)
        : matrix(matrix), k_stride(k_stride), along_k(k_stride == 1 || picked) {
      side = along_k ? id / (kStep / kRun) : id % (kSide / kRun) * kRun;
      k = along_k ? id % (kStep / kRun) * kRun : id / (kSide / kRun);
      sides_left = sides - side;
      const int64_t line = picked && sides_left > 0 ? picked[first + side] : first + side;
      offset = origin + line * side_stride + k * k_stride;
      stride = along_k ? k_stride : side_stride;
    }

    ONEDNN_OPS_INLINE void load(int64_t done, int64_t depth, float (&run)[kRun]) const {
      const int k_left = lesser<int64_t>(depth - done, kStep) - k;
      const int count = k_left <= 0 || sides_left <= 0 ? 0 : along_k ? k_left : sides_left;
      load_run(matrix, offset + done * k_stride, stride, count, run);
    }

    ONEDNN_OPS_INLINE void store(const float (&run)[kRun], Stage& stage) const {
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        stage.at[along_k ? k + i : k][along_k ? side : side + i] = run[i];
    }
  };

  Product p;

  [[sycl::reqd_work_group_size(kWorkItems)]] void operator()(sycl::nd_item<1> item) const {
    auto& stages = local_memory<Stage[2]>(item);
    const int id = item.get_local_id(0);
    const int row = id / (kSide / kRun) * kRun, col = id % (kSide / kRun) * kRun;

    for_each_tile(p, kTiled, item, [&](const Tile<int64_t>& tile) ONEDNN_OPS_INLINE_LAMBDA {
      const Loader a(p.a, offset_of(p.a, tile.group, 0, tile.k), p.a.row_stride, p.a.col_stride,
                     tile.row, tile.rows, p.a_rows, id);
      const Loader b(p.b, offset_of(p.b, tile.group, tile.k, 0), p.b.col_stride, p.b.row_stride,
                     tile.col, tile.cols, nullptr, id);
      float sums[kRun][kRun] = {}, next_a[kRun], next_b[kRun];
      a.load(0, tile.depth, next_a);
      b.load(0, tile.depth, next_b);
      for (int64_t done = 0; done < tile.depth; done += kStep) {
        a.store(next_a, stages[0]);
        b.store(next_b, stages[1]);
        sycl::group_barrier(item.get_group());
        a.load(done + kStep, tile.depth, next_a);
        b.load(done + kStep, tile.depth, next_b);
#pragma unroll
        for (int k = 0; k < kStep; ++k)
#pragma unroll
          for (int i = 0; i < kRun; ++i)
#pragma unroll
            for (int j = 0; j < kRun; ++j)
              sums[i][j] += stages[0].at[k][row + i] * stages[1].at[k][col + j];
        sycl::group_barrier(item.get_group());
      }
      finish_rows(tile, row, col, sums);
    });
  }

  // The rows move up through sums[0], so that the epilogue is compiled once and not kRun times.
  ONEDNN_OPS_INLINE void finish_rows(const Tile<int64_t>& tile, int row, int col,
                                     float (&sums)[kRun][kRun]) const {
#pragma nounroll
    for (int done = 0; done < kRun; ++done) {
      finish_run(p, tile, row + done, col, sums[0]);
#pragma unroll
      for (int i = 0; i + 1 < kRun; ++i)
#pragma unroll
        for (int j = 0; j < kRun; ++j) sums[i][j] = sums[i + 1][j];
    }
  }
};

}  // namespace onednn_ops::gpu::portable
