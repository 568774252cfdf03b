// The packed GEMM's two ways of storing its accumulators, which local memory transposes on the way.
#pragma once
#include "sycl/gemm/common/activations.hpp"
#include "sycl/gemm/common/staged_accumulators.hpp"
#include "sycl/gemm/hopper/block_values.hpp"
#include "sycl/gemm/hopper/column_terms.hpp"
#include "sycl/gemm/hopper/ring.hpp"

namespace onednn_ops::gpu::hopper {

// A lane has two columns. Of each 8 rows, it has four accumulators: two rows of one, and then of
// the other.
template <int32_t Type, bool BDenseK>
struct PackedStores {
  using S = Packed;
  using Accumulators = float[S::kRows / 2];
  using Terms = ColumnTerms[2];

  const Params& params;
  const Tile<int32_t>& tile;
  const uint32_t buffer;
  const int consumer, warp = ptx::warp() % 4, lane = ptx::lane();

  ONEDNN_OPS_INLINE void load(Terms& terms) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int col = Piece(params, tile, consumer).col + column(which);
      terms[which].load(params.p, tile, min<int>(col, params.p.n - 1));
    }
  }

  // Any epilogue.
  ONEDNN_OPS_INLINE void finished(const Accumulators& acc) const {
    constexpr int kRows = 32;
    using Staged = StagedAccumulators<kRows, kLine, 4>;
    static_assert(S::kBuffersAt + S::kConsumers * sizeof(Staged) <= S::kControlAt);
    Staged& staged = ptx::local<Staged>(buffer + consumer * sizeof(Staged));
    sync_consumers();  // the accumulators are staged where the tables were
#pragma nounroll
    for (int first_row = 0; first_row < tile.rows; first_row += kRows) {
      for_each_sum<kRows>(acc, first_row, [&](int i, float sum) ONEDNN_OPS_INLINE_LAMBDA {
        staged.at[row_of(i)][column(i / 2 % 2)] = sum;
      });
      staged.finish(params.p, tile, first_row, consumer * kLine, 32 * warp + lane, kWarpGroup,
                    []() ONEDNN_OPS_INLINE_LAMBDA { sync_consumers(); });
    }
  }

  // The epilogues that `fuses_packed` accepts. They hold up the matrix units, so the values pass
  // through local memory already rounded. A gate is applied after that, and an activation before.
  ONEDNN_OPS_INLINE void fused(const Accumulators& acc, const Terms& terms) const {
    const Gemm& p = params.p;
    const bool gated = p.gate.layout != kGateNone, twice = p.pre_activation.data && !gated;
#pragma nounroll
    for (int turn = 0; turn < ceil_div(tile.rows, kFusedRows) << twice; ++turn) {
      const int first_row = (turn >> twice) * kFusedRows;
      const bool activates = !gated && (!twice || turn % 2);
      float values[kFusedRows / 2];
      for_each_sum<kFusedRows>(acc, first_row, [&](int i, float sum) ONEDNN_OPS_INLINE_LAMBDA {
        values[i] = terms[i / 2 % 2].apply(sum);
      });
      if (activates && !tile.padding) FusedActivations::apply(p.activation, values);
      sync_consumers();  // the tables, or the last turn's rows, have been read
      stage(values);
      sync_consumers();
      write(first_row, activates);
    }
    sync_consumers();
  }

 private:
  static constexpr int kFusedRows = 64, kVector = 8, kRowBytes = S::kPieces * kLineBytes;
  static_assert(S::kBuffersAt + kFusedRows * kRowBytes <= S::kControlAt);
  using Rounded = Vector<Element<Type>, kVector>;

  ONEDNN_OPS_INLINE static void sync_consumers() {
    ptx::sync_named(kConsumerBarriers, S::kConsumers * kWarpGroup);
  }

  ONEDNN_OPS_INLINE int column(int which) const {
    return 16 * warp + column_of<BDenseK>(lane, which);
  }
  ONEDNN_OPS_INLINE int row_of(int i) const { return i / 4 * 8 + lane % 4 * 2 + i % 2; }

  // Registers cannot be indexed, so each `Rows` of the accumulators have a branch of their own.
  template <int Rows, class Use>
  ONEDNN_OPS_INLINE static void for_each_sum(const Accumulators& acc, int first_row, Use use) {
#pragma unroll
    for (int part = 0; part < S::kRows / Rows; ++part) {
      if (part * Rows != first_row) continue;
#pragma unroll
      for (int i = 0; i < Rows / 2; ++i) use(i, ptx::copy(acc[part * Rows / 2 + i]));
    }
  }

  // The swizzle spreads a column over the banks.
  ONEDNN_OPS_INLINE uint32_t vector_at(int row, int index) const {
    return buffer + row / 8 * 8 * kRowBytes + (row % 8 * kRowBytes + (index ^ row % 8) * 16);
  }

  ONEDNN_OPS_INLINE void stage(const float (&values)[kFusedRows / 2]) const {
    const int first_vector = (consumer * kLine + 16 * warp) / kVector;
    uint32_t pairs[kFusedRows / 4];
#pragma unroll
    for (int i = 0; i < kFusedRows / 4; ++i) {
      const float* const low = values + (BDenseK ? 2 * i : i / 2 * 4 + i % 2);
      pairs[i] = narrow_pair(low[0], low[BDenseK ? 1 : 2], Element<Type>{});
      if (!BDenseK)
        ptx::local<uint32_t>(vector_at(lane % 4 * 2 + i % 2, first_vector + lane / 16) +
                             i / 2 * 8 * kRowBytes + lane / 4 % 4 * 4) = pairs[i];
    }
    if (!BDenseK) return;
    const uint32_t start = vector_at(lane / 16 * 8 + lane % 8, first_vector + lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < kFusedRows / 16; ++i)
      ptx::store_4_transposed(start + 16 * i * kRowBytes, pairs + 4 * i);
  }

  // A work-item takes two vectors of a row: neighbours, or else the same one of either piece.
  ONEDNN_OPS_INLINE void write(int first_row, bool activated) const {
    const Gemm& p = params.p;
    const bool interleaved = p.gate.layout == kGateInterleaved;
    const int id = consumer * kWarpGroup + 32 * warp + lane, first = id % 8 << interleaved;
    const int indices[] = {first, first + (interleaved ? 1 : kLine / kVector)};
    const Matrix whole = activated ? Matrix(p.out) : Matrix(p.pre_activation);
    int cols[2];
    bool inside[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Piece piece(params, tile, indices[i] * kVector / kLine);
      const int place = indices[i] * kVector % kLine;
      cols[i] = piece.col + place, inside[i] = place < piece.cols;
    }
#pragma unroll
    for (int step = 0; step < kFusedRows; step += 32) {
      const int row = step + id / 8;
      if (first_row + row >= tile.rows) break;
      const auto store = [&](const Matrix& matrix, int col,
                             Rounded vector) ONEDNN_OPS_INLINE_LAMBDA {
        vector.write(static_cast<uint16_t*>(matrix.data) +
                     offset_of(matrix, tile.group, tile.row + first_row + row, 0) + col);
      };
      Rounded vectors[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) vectors[i].read(&ptx::local<char>(vector_at(row, indices[i])));
#pragma unroll
      for (int i = 0; i < 2; ++i)
        if (whole.data && inside[i]) store(whole, cols[i], vectors[i]);
      if (p.gate.layout != kGateNone && inside[0])
        store(p.out, cols[0] >> interleaved, through_gate(vectors, interleaved));
    }
  }

  ONEDNN_OPS_INLINE Rounded through_gate(const Rounded (&vectors)[2], bool interleaved) const {
    const Gemm& p = params.p;
    float both[2][kVector], values[kVector], factors[kVector];
    vectors[0].widen_to(both[0]), vectors[1].widen_to(both[1]);
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const float* const pair = both[i / 4] + i % 4 * 2;
      values[i] = gate_input(p.gate, interleaved ? pair[0] : both[0][i]);
      factors[i] = linear_factor(p.gate, interleaved ? pair[1] : both[1][i]);
    }
    if (!tile.padding) FusedActivations::apply(p.activation, values);
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[i] *= factors[i];
    Rounded result;
    result.narrow_from(values);
    return result;
  }
};

}  // namespace onednn_ops::gpu::hopper
