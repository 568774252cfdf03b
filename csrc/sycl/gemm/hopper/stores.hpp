// A consumer warp's three ways of storing its 16 rows of accumulators, each through its buffer.
#pragma once
#include "common/epilogue.hpp"
#include "sycl/gemm/common/activations.hpp"
#include "sycl/gemm/hopper/ring.hpp"

namespace onednn_ops::gpu::hopper {

template <class S, int32_t Type>
struct Stores {
  static constexpr int kPieces = S::kPieces, kPieceAccumulators = kLine / 2;
  static constexpr int kHalfBuffer = kWarpRows * kLineBytes;
  using Accumulators = float[S::kCols / 2];

  const Params& params;
  const Tile<int32_t>& tile;
  const int first_row, lane;
  const uint32_t buffer;

  // Rounds pieces into the two halves of the buffer in turn, for TMA to store.
  ONEDNN_OPS_INLINE void plain(const Accumulators& acc) const {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if (piece == 2 && tile.cols <= 2 * kLine) break;  // the next tile may start here
      const uint32_t half = buffer + piece % 2 * kHalfBuffer;
      if (lane == 0) ptx::tma_store_wait<(kPieces > 1)>();
      round_to(half, acc + piece * kPieceAccumulators);
      ptx::fence_async();
      ptx::sync_warp();
      if (lane == 0)
        ptx::tma_store(
            ptx::parameters() + offsetof(Params, out_map),
            {tile.col + piece * kLine, tile.row + first_row, plane_of(params.p.out, tile)}, half);
    }
  }

  // The epilogues that `fuses` accepts, worked out where the accumulators are. They hold up the
  // matrix units, and this way takes a third of the time of `finished`.
  ONEDNN_OPS_INLINE void fused(Accumulators& acc) const {
    const Gemm& p = params.p;
    if (lane == 0) ptx::tma_store_wait<0>();
    if (p.bias.data && !tile.padding) add_bias(acc);
    if (p.residual.data && !tile.padding) add_residual(acc);
    if (p.pre_activation.data) {
#pragma unroll
      for (int index = 0; index < kPieces; ++index) {
        const Piece piece(params, tile, index);
        round_to(buffer, acc + index * kPieceAccumulators);
        write(p.pre_activation, piece.col, piece.cols);
      }
    }
    const bool interleaved = kPieces > 1 && p.gate.layout == kGateInterleaved;
    const bool gated = interleaved || (kPieces > 1 && params.paired);
    const bool limited = p.gate.limit < math::kInfinity;
    const int col = tile.col >> interleaved, cols = tile.cols >> interleaved;
#pragma nounroll
    for (int piece = 0; piece * kLine < cols; ++piece) {
      float values[kPieceAccumulators];
      // Registers cannot be indexed, so each piece has a branch of its own.
      const auto with_pairs = [&](auto use) ONEDNN_OPS_INLINE_LAMBDA {
#pragma unroll
        for (int candidate = 0; candidate < kPieces / 2; ++candidate) {
          const float* both = acc + 2 * candidate * kPieceAccumulators;
          if (candidate == piece && interleaved) {
#pragma unroll
            for (int i = 0; i < kPieceAccumulators; ++i)
              use(values[i], both[2 * i], both[2 * i + 1]);
          } else if (candidate == piece) {
#pragma unroll
            for (int i = 0; i < kPieceAccumulators; ++i)
              use(values[i], both[i], both[kPieceAccumulators + i]);
          }
        }
      };
      if (gated) {
        with_pairs([](float& value, float g, float)
                       ONEDNN_OPS_INLINE_LAMBDA { value = ptx::copy(g); });
        if (limited) {
#pragma unroll
          for (float& value : values) value = gate_input(p.gate, value);
        }
      } else {
#pragma unroll
        for (int candidate = 0; candidate < kPieces; ++candidate) {
          if (candidate != piece) continue;
#pragma unroll
          for (int i = 0; i < kPieceAccumulators; ++i)
            values[i] = ptx::copy(acc[candidate * kPieceAccumulators + i]);
        }
      }
      FusedActivations::apply(p.activation, values);
      const auto multiply = [&](Gate gate) ONEDNN_OPS_INLINE_LAMBDA {
        with_pairs([&](float& value, float, float u)
                       ONEDNN_OPS_INLINE_LAMBDA { value *= linear_factor(gate, ptx::copy(u)); });
      };
      if (gated && limited) multiply(p.gate);
      if (gated && !limited) multiply({kGateHalves, math::kInfinity, p.gate.linear_offset});

      if (interleaved)
        round_singles(values);
      else
        round_to(buffer, values);
      write(p.out, col + piece * kLine, cols - piece * kLine);
    }
  }

  // Passes float32 pieces through the buffer, so that each lane gets vectors of 8 columns and the
  // shared epilogue is compiled once, outside the unrolled code.
  ONEDNN_OPS_INLINE void finished(const Accumulators& acc) const {
    // The address of 4 columns. The swizzle keeps both the writes and the reads off shared banks.
    const auto quad = [&](int row, int index) ONEDNN_OPS_INLINE_LAMBDA {
      return buffer + row * kLine * 4 + (index ^ row % 4 * 2 ^ index / 8) * 16;
    };
    if (lane == 0) ptx::tma_store_wait<0>();
#pragma nounroll
    for (int piece = 0; piece * kLine < tile.cols; ++piece) {
      ptx::sync_warp();
#pragma unroll
      for (int candidate = 0; candidate < kPieces; ++candidate) {
        if (candidate != piece) continue;
#pragma unroll
        for (int i = 0; i < kPieceAccumulators / 2; ++i)
          ptx::store_2(quad(lane / 4 + i % 2 * 8, i / 2 * 2 + lane % 4 / 2) + lane % 2 * 8,
                       acc + candidate * kPieceAccumulators + 2 * i);
      }
      ptx::sync_warp();
#pragma nounroll
      for (int row = lane / 8; row < min(kWarpRows, tile.rows - first_row); row += 4) {
        const int lane = ptx::lane();
        float vector[8];
        ptx::load_4(quad(row, lane % 8 * 2), vector);
        ptx::load_4(quad(row, lane % 8 * 2 + 1), vector + 4);
        finish_vector(params.p, tile, first_row + row, piece * kLine + lane % 8 * 8, vector);
      }
    }
  }

 private:
  // The address of 8 rounded columns, in TMA's swizzle.
  ONEDNN_OPS_INLINE static uint32_t eight(uint32_t start, int row, int index) {
    return start + row * kLineBytes + (index ^ row % 8) * 16;
  }

  ONEDNN_OPS_INLINE void round_to(uint32_t start, const float* piece) const {
    uint32_t pairs[kPieceAccumulators / 2];
#pragma unroll
    for (int i = 0; i < kPieceAccumulators / 2; ++i)
      pairs[i] = narrow_pair(piece[2 * i], piece[2 * i + 1], Element<Type>{});
    ptx::sync_warp();
#pragma unroll
    for (int i = 0; i < 4; ++i)
      ptx::store_16x16(eight(start, lane % kWarpRows, 2 * i + lane / 16), pairs + 4 * i);
  }

  // An interleaved gate leaves a lane one of every 4 columns, in two rows.
  ONEDNN_OPS_INLINE void round_singles(const float* piece) const {
    ptx::sync_warp();
#pragma unroll
    for (int i = 0; i < kPieceAccumulators / 2; ++i) {
      const uint32_t rows = narrow_pair(piece[2 * i], piece[2 * i + 1], Element<Type>{});
      const uint32_t upper = eight(buffer, lane / 4, i / 2) + i % 2 * 8 + lane % 4 * 2;
      ptx::store_2_bytes(upper, rows);
      ptx::store_2_bytes(upper + 8 * kLineBytes, rows >> 16);
    }
  }

  // Unlike TMA, this stops at a group's last row.
  ONEDNN_OPS_INLINE void write(const Matrix& matrix, int col, int cols) const {
    const int row = lane / 8, first = lane % 8 * 8;
    const uint16_t* to = static_cast<uint16_t*>(matrix.data) +
                         offset_of(matrix, tile.group, tile.row + first_row + row, 0) + col + first;
    ptx::sync_warp();
    float bits[kWarpRows / 4][4];
#pragma unroll
    for (int i = 0; i < kWarpRows / 4; ++i)
      ptx::load_4(eight(buffer, row + 4 * i, lane % 8), bits[i]);
#pragma unroll
    for (int i = 0; i < kWarpRows / 4; ++i)
      if (first < cols && first_row + row + 4 * i < tile.rows)
        ptx::store_global_4(to + 4 * i * matrix.row_stride, bits[i]);
  }

  // The buffer takes two pieces at a time. The others come as far as the L2 cache meanwhile.
  ONEDNN_OPS_INLINE void add_residual(Accumulators& acc) const {
    const Matrix& residual = params.p.residual;
    const int row = lane / 8, first = lane % 8 * 8, rows = tile.rows - first_row;
    const uint16_t* const from = static_cast<const uint16_t*>(residual.data) +
                                 offset_of(residual, tile.group, tile.row + first_row, 0);
    if (const Piece later(params, tile, 2 + lane / kWarpRows);
        kPieces > 2 && later.cols > 0 && lane % kWarpRows < rows)
      prefetch_line(from + lane % kWarpRows * residual.row_stride + later.col);
#pragma unroll
    for (int pair = 0; pair < kPieces; pair += 2) {
      constexpr int kAtOnce = min(kPieces, 2);
      ptx::sync_warp();
#pragma unroll
      for (int half = 0; half < kAtOnce; ++half) {
        const Piece piece(params, tile, pair + half);
#pragma unroll
        for (int own = row; own < row + kWarpRows; own += 4)
          ptx::copy_16(eight(buffer + half * kHalfBuffer, own, lane % 8),
                       from + own * residual.row_stride + piece.col + first,
                       first >= piece.cols || own >= rows);
      }
      ptx::wait_for_copies();
      ptx::sync_warp();
#pragma unroll
      for (int i = 0; i < 4 * kAtOnce; ++i) {
        uint32_t pairs[4];
        ptx::load_16x16(
            eight(buffer + i / 4 * kHalfBuffer, lane % kWarpRows, i % 4 * 2 + lane / 16), pairs);
#pragma unroll
        for (int j = 0; j < 8; ++j)
          acc[pair * kPieceAccumulators + 8 * i + j] +=
              params.p.residual_scale * widen(Element<Type>{uint16_t(pairs[j / 2] >> j % 2 * 16)});
      }
    }
  }

  // Each lane reads 8 columns, and they all share them through the buffer's second half.
  ONEDNN_OPS_INLINE void add_bias(Accumulators& acc) const {
    const Matrix& bias = params.p.bias;
    const Piece piece(params, tile, lane / 8);
    const int first = lane % 8 * 8;
    float vector[8];
    load_vector(bias, offset_of(bias, tile.group, 0, piece.col + first), bias.col_stride,
                piece.cols - first, vector);
    ptx::sync_warp();
#pragma unroll
    for (int i = 0; i < 8; i += 2)
      ptx::store_2(buffer + kHalfBuffer + (lane * 8 + i) * 4, vector + i);
    ptx::sync_warp();
#pragma unroll
    for (int j = 0; j < S::kCols / 8; ++j) {
      float pair[2];
      ptx::load_2(buffer + kHalfBuffer + (j * 8 + lane % 4 * 2) * 4, pair);
#pragma unroll
      for (int i = 0; i < 4; ++i) acc[4 * j + i] += pair[i % 2];
    }
  }
};

}  // namespace onednn_ops::gpu::hopper
