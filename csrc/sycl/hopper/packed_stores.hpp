// The packed product's two ways of storing its sums, which local memory transposes on the way.
#pragma once
#include "sycl/hopper/activations.hpp"
#include "sycl/hopper/block_values.hpp"
#include "sycl/hopper/ring.hpp"
#include "sycl/staged_sums.hpp"

namespace onednn_ops::gpu::hopper {

template <int32_t Type, bool BDenseK>
struct PackedStores {
  using S = Packed;
  using Sums = float[S::kRows / 2];
  static constexpr int kRows = 32, kEach = kRows / 2, kRun = 8;
  using Staged = StagedSums<kRows, kLine, 4>;
  static_assert(S::kBuffersAt + 2 * sizeof(Staged) <= S::kControlAt);

  const Params& params;
  const Tile<int32_t>& tile;
  Staged* const both;  // one for each consumer
  const int consumer, warp, lane;

  // Any epilogue.
  ONEDNN_OPS_INLINE void finished(const Sums& sums) const {
#pragma nounroll
    for (int first_row = 0; first_row < tile.rows; first_row += kRows) {
      stage(sums, first_row, [](float sum, int) ONEDNN_OPS_INLINE_LAMBDA { return sum; });
      both[consumer].finish(params.p, tile, first_row, consumer * kLine, 32 * warp + lane,
                            kWarpGroup, []() ONEDNN_OPS_INLINE_LAMBDA { sync_consumers(); });
    }
  }

  // The epilogues that `fuses_packed` accepts, in a tenth of the time.
  ONEDNN_OPS_INLINE void fused(const Sums& sums) const {
    const Product& p = params.p;
    float scales[2], biases[2];
    load_column_terms(scales, biases);
    // Each work-item takes two runs: neighbours, or else the same one of either piece.
    const bool interleaved = p.gate.layout == kGateInterleaved;
    const int row = id() / 8, first = interleaved ? id() % 4 * 2 * kRun : id() % 8 * kRun;
    const int pieces[2] = {interleaved ? id() / 4 % 2 : 0, interleaved ? id() / 4 % 2 : 1};
    const int places[2] = {first, interleaved ? first + kRun : first};
    const auto write = [&](const Matrix& matrix, int at_row, int col,
                           const float* values) ONEDNN_OPS_INLINE_LAMBDA {
      const auto& run = *reinterpret_cast<const float (*)[kRun]>(values);
      WholeRuns<Element<Type>>::store(matrix, tile.row + at_row,
                                      tile.group * matrix.group_stride + col, kRun, run);
    };
#pragma nounroll
    for (int first_row = 0; first_row < tile.rows; first_row += kRows) {
      stage(sums, first_row, [&](float sum, int which) ONEDNN_OPS_INLINE_LAMBDA {
        return sum * scales[which] + biases[which];
      });
      sync_consumers();
      Run<float, kRun> runs[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) runs[i].read(&both[pieces[i]].at[row][places[i]]);
      sync_consumers();
      if (first_row + row >= tile.rows) continue;

#pragma nounroll
      for (int i = 0; i < 2; ++i) {
        const Piece piece(params, tile, i ? pieces[1] : pieces[0]);
        const int place = i ? places[1] : places[0];
        if (place >= piece.cols) break;
        Run<float, kRun> run = i ? runs[1] : runs[0], linear = run;
        if (p.pre_activation.data)
          write(p.pre_activation, first_row + row, piece.col + place, run.elements);
        int col = piece.col + place;
        if (p.gate.layout != kGateNone) {
          if (i == 0) continue;
          col = interleaved ? (col - kRun) / 2 : col - int(tiled_cols(p));
#pragma unroll
          for (int j = 0; j < kRun; ++j) {
            const float* pair = runs[j / 4].elements + j % 4 * 2;
            run.elements[j] = gate_input(p.gate, interleaved ? pair[0] : runs[0].elements[j]);
            linear.elements[j] = linear_factor(p.gate, interleaved ? pair[1] : runs[1].elements[j]);
          }
        }
        if (!tile.padding) FusedActivations::apply(p.activation, run.elements);
        if (p.gate.layout != kGateNone) {
#pragma unroll
          for (int j = 0; j < kRun; ++j) run.elements[j] *= linear.elements[j];
        }
        write(p.out, first_row + row, col, run.elements);
      }
    }
  }

  ONEDNN_OPS_INLINE static void sync_consumers() {
    ptx::sync_named(kConsumerBarriers, 2 * kWarpGroup);
  }

 private:
  ONEDNN_OPS_INLINE int id() const { return consumer * kWarpGroup + 32 * warp + lane; }
  ONEDNN_OPS_INLINE int column(int which) const {
    return 16 * warp + column_of<BDenseK>(lane, which);
  }
  ONEDNN_OPS_INLINE float& place(Staged& staged, int i) const {
    return staged.at[i / 4 * 8 + lane % 4 * 2 + i % 2][column(i / 2 % 2)];
  }

  // Registers cannot be indexed, so each kRows of the sums have a branch of their own.
  template <class Change>
  ONEDNN_OPS_INLINE void stage(const Sums& sums, int first_row, Change change) const {
#pragma unroll
    for (int part = 0; part < S::kRows / kRows; ++part) {
      if (part * kRows != first_row) continue;
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        place(both[consumer], i) = change(ptx::copy(sums[part * kEach + i]), i / 2 % 2);
    }
  }

  ONEDNN_OPS_INLINE void load_column_terms(float (&scales)[2], float (&biases)[2]) const {
    const Product& p = params.p;
    const int col = Piece(params, tile, consumer).col + column(0);
    const auto load = [&](const Matrix& matrix, float absent,
                          float (&values)[2]) ONEDNN_OPS_INLINE_LAMBDA {
      values[0] = values[1] = absent;
      const int apart = column(1) - column(0);
      if (matrix.data && !tile.padding)
        load_numbers(matrix, offset_of(matrix, tile.group, 0, col), apart * matrix.col_stride,
                     col + apart < p.n ? 2 : col < p.n, values);
    };
    float whole[2];
    load(p.sum_scales[kColumnScale], 1, scales);
    load(p.sum_scales[kTensorScaleOfB], 1, whole);
    load(p.bias, 0, biases);
    scales[0] *= whole[0], scales[1] *= whole[1];
  }
};

}  // namespace onednn_ops::gpu::hopper
