// The portable GEMM: 64x64 tiles through local memory, 4x4 accumulators for each work-item.
// Operands are widened as they are staged, so one kernel serves every type, stride and alignment.
#pragma once
#include "sycl/gemm/common/schedule.hpp"
#include "sycl/gemm/common/staged_accumulators.hpp"
#include "sycl/gemm/portable/arithmetic.hpp"
#include "sycl/gemm/portable/shapes.hpp"
#include "sycl/local_memory.hpp"

namespace onednn_ops::gpu::portable {

template <class Arithmetic>
struct TiledKernel {
  using Value = typename Arithmetic::Value;
  static constexpr int kSide = kTiled.rows, kStep = 16, kVector = 4;
  static_assert(kTiled.cols == kSide && kSide * kStep == kWorkItems * kVector);
  struct alignas(16) Stage {
    Value at[kStep][kSide + kVector];  // padded, to spread transposing writes over the banks
  };
  union Memory {
    Stage stages[2];
    StagedAccumulators<Arithmetic::kLowPrecision ? kSide : 1, kSide> acc;
  };

  // One work-item's share of staging an operand: a vector along whichever dimension is dense.
  // An operand's sides are a's rows, or b's columns.
  template <bool IsA>
  struct Loader {
    const Gemm& p;
    const Tile<int64_t>& tile;
    int64_t line;
    int side, k, sides_left;
    bool along_k;

    ONEDNN_OPS_INLINE Loader(const Gemm& p, const Tile<int64_t>& tile, int id)
        : p(p), tile(tile), along_k(IsA ? p.a.col_stride == 1 || p.a_rows : p.b.row_stride == 1) {
      side = along_k ? id / (kStep / kVector) : id % (kSide / kVector) * kVector;
      k = along_k ? id % (kStep / kVector) * kVector : id / (kSide / kVector);
      sides_left = (IsA ? tile.rows : tile.cols) - side;
      line = !IsA ? tile.col + side : sides_left > 0 ? row_of_a(p, tile.row + side) : 0;
    }

    // N elements of the vector, from its `first` on.
    template <int N>
    ONEDNN_OPS_INLINE void load(int64_t done, int first, Value (&vector)[N]) const {
      const int k_left = min<int64_t>(tile.k_size - done, kStep) - k;
      const int count =
          k_left <= 0 || sides_left <= 0 ? 0 : (along_k ? k_left : sides_left) - first;
      const int64_t at = tile.k + done + k + (along_k ? first : 0),
                    own = line + (along_k ? 0 : first);
      const Along along = along_k == IsA ? Along::kRow : Along::kColumn;
      if constexpr (IsA)
        Arithmetic::load(p.a, p.a_scaling, tile.group, own, at, along, count, vector);
      else
        Arithmetic::load(p.b, p.b_scaling, tile.group, at, own, along, count, vector);
    }

    // Any element may start a block of scales, so a low-precision vector is read one at a time.
    ONEDNN_OPS_INLINE void load(int64_t done, Value (&vector)[kVector]) const {
      if constexpr (!Arithmetic::kLowPrecision) return load(done, 0, vector);
#pragma nounroll
      for (int first = 0; first < kVector; ++first) {
        Value one[1];
        load(done, first, one);
#pragma unroll
        for (int i = 0; i < kVector; ++i) vector[i] = i == first ? one[0] : vector[i];
      }
    }

    ONEDNN_OPS_INLINE void store(const Value (&vector)[kVector], Stage& stage) const {
#pragma unroll
      for (int i = 0; i < kVector; ++i)
        stage.at[along_k ? k + i : k][along_k ? side : side + i] = vector[i];
    }
  };

  Gemm p;

  [[sycl::reqd_work_group_size(kWorkItems)]] void operator()(sycl::nd_item<1> item) const {
    Memory& memory = local_memory<Memory>(item);
    auto& stages = memory.stages;
    const int id = item.get_local_id(0);
    const int row = id / (kSide / kVector) * kVector, col = id % (kSide / kVector) * kVector;
    const auto barrier = [&]() ONEDNN_OPS_INLINE_LAMBDA { sycl::group_barrier(item.get_group()); };

    for_each_tile(p, kTiled, item, [&](const Tile<int64_t>& tile) ONEDNN_OPS_INLINE_LAMBDA {
      const Loader<true> a(p, tile, id);
      const Loader<false> b(p, tile, id);
      Value acc[kVector][kVector] = {}, next_a[kVector] = {}, next_b[kVector] = {};
      // The first iteration only loads, so that the load code is compiled once.
      for (int64_t done = -kStep; done < tile.k_size; done += kStep) {
        a.store(next_a, stages[0]);
        b.store(next_b, stages[1]);
        barrier();
        a.load(done + kStep, next_a);
        b.load(done + kStep, next_b);
        if (done >= 0) {
#pragma unroll
          for (int k = 0; k < kStep; ++k)
#pragma unroll
            for (int i = 0; i < kVector; ++i)
#pragma unroll
              for (int j = 0; j < kVector; ++j)
                add_product(acc[i][j], stages[0].at[k][row + i], stages[1].at[k][col + j]);
        }
        barrier();
      }
      if constexpr (Arithmetic::kLowPrecision) {
#pragma unroll
        for (int i = 0; i < kVector; ++i)
#pragma unroll
          for (int j = 0; j < kVector; ++j) memory.acc.at[row + i][col + j] = as_sum(p, acc[i][j]);
        memory.acc.finish(p, tile, 0, 0, id, kWorkItems, barrier);
      } else {
        finish_rows(tile, row, col, acc);
      }
    });
  }

  // The rows move up through accumulators[0], so that the epilogue is compiled once and not kVector
  // times.
  ONEDNN_OPS_INLINE void finish_rows(const Tile<int64_t>& tile, int row, int col,
                                     float (&acc)[kVector][kVector]) const {
#pragma nounroll
    for (int done = 0; done < kVector; ++done) {
      finish_vector(p, tile, row + done, col, acc[0]);
#pragma unroll
      for (int i = 0; i + 1 < kVector; ++i)
#pragma unroll
        for (int j = 0; j < kVector; ++j) acc[i][j] = acc[i + 1][j];
    }
  }
};

}  // namespace onednn_ops::gpu::portable
