// GEMV for tiles of up to 12 rows (7 with AMX), where reading b is the whole cost. b is widened in
// registers as it streams from memory, and only a is packed. Accumulators are float32. b is dense
// along either dimension, at any alignment.
#pragma once
#include "cpu/dequantize/dequantize.hpp"
#include "cpu/gemm/accumulators.hpp"

namespace onednn_ops::cpu::gemv {

inline constexpr int kMaxRows = 12, kBlockK = 4096;
using PackedA = Panels<kBlockK, kBlockK + 16, 32>;

struct Scratch {
  alignas(kCacheLine) float a[PackedA::kPanelFloats];
};

inline bool suits(const Gemm& p, const CpuTile& tile) {
  return tile.rows <= kMaxRows && p.arithmetic != kInt32 &&
         (p.b.row_stride == 1 || p.b.col_stride == 1);
}

// Accumulators of `Rows` rows with 4 columns that are dense along k, prefetching `ahead` elements
// on.
template <int Rows, class T>
ONEDNN_OPS_INLINE void dot_products(const float* a, const T* const (&cols)[4], int k_size,
                                    int64_t ahead, Accumulators acc) {
  Vec partial[Rows][4];
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) partial[i][j] = Vec{};

  const auto step = [&](int k, int count) ONEDNN_OPS_INLINE_LAMBDA {
    Vec weights[4];
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) weights[j] = load(cols[j] + k, count);
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const Vec x = load(a + i * PackedA::kPitch + k);
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) partial[i][j] += x * weights[j];
    }
  };
  constexpr int kLine = kCacheLine / sizeof(T);
  int k = 0;
  for (; k + kLine <= k_size; k += kLine) {
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) __builtin_prefetch(cols[j] + k + ahead, 0, 2);
#pragma GCC unroll 4
    for (int part = 0; part < kLine; part += kLanes) step(k + part, kLanes);
  }
#pragma GCC unroll 1
  for (; k < k_size; k += kLanes) step(k, k_size - k);

#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) reduce_lanes(partial[i], acc.at(i, 0));
}

template <class T>
void add_dense_cols(PackedA a, int rows, const Block& b, Accumulators acc) {
  constexpr int kRowsAtOnce = kRegisters == 32 ? 6 : 2;
  const T* data = reinterpret_cast<const T*>(b.data);
  // Four columns far apart make four long streams, which the hardware prefetches best.
  const int quarter = ceil_div(b.cols, 4);
  for (int col = 0; col < quarter; ++col) {
    // Past the last column it is read again, for accumulators that are never stored.
    const T* cols[4];
    for (int j = 0; j < 4; ++j) cols[j] = data + min(col + j * quarter, b.cols - 1) * b.col_stride;
    alignas(16) float totals[kMaxRows][4] = {};
    for (int row = 0; row < rows; row += kRowsAtOnce)
      with_constant<kRowsAtOnce>(rows - row, [&](auto height) {
        dot_products<height>(a.at(row, 0), cols, b.rows, b.col_stride, {totals[row], 4});
      });
    for (int row = 0; row < rows; ++row)
      for (int j = 0; j < 4; ++j) *acc.at(row, col + j * quarter) += totals[row][j];
  }
}

// Adds `BlockK` rows of b, `apart` rows from each other and each scaled by its element of a, to
// every row of accumulators.
template <int BlockK, class T>
ONEDNN_OPS_INLINE void add_scaled_rows(const float* a, int rows, const T* b, int64_t pitch,
                                       int apart, int cols, Accumulators acc) {
  const auto step = [&](int col, int count) ONEDNN_OPS_INLINE_LAMBDA {
    Vec weights[BlockK][2];
#pragma GCC unroll 8
    for (int k = 0; k < BlockK; ++k) {
      const T* from = b + k * apart * pitch + col;
#pragma GCC unroll 2
      for (unsigned byte = 0; byte < 2 * kLanes * sizeof(T); byte += kCacheLine)
        __builtin_prefetch(from + 2 * pitch + byte / sizeof(T), 0, 2);
      weights[k][0] = load(from, count);
      weights[k][1] = load(from + kLanes, count - kLanes);
    }
    for (int row = 0; row < rows; ++row) {
      float* sum = acc.at(row, col);
      Vec low = load(sum), high = load(sum + kLanes);
#pragma GCC unroll 8
      for (int k = 0; k < BlockK; ++k) {
        const float x = a[row * PackedA::kPitch + k * apart];
        low += x * weights[k][0];
        high += x * weights[k][1];
      }
      store(sum, low);
      store(sum + kLanes, high);
    }
  };
  int col = 0;
  for (; col + 2 * kLanes <= cols; col += 2 * kLanes) step(col, 2 * kLanes);
  if (col < cols) step(col, cols - col);
}

template <class T>
void add_dense_rows(PackedA a, int rows, const Block& b, Accumulators acc) {
  constexpr int kStreams = kRegisters / 4;
  const T* data = reinterpret_cast<const T*>(b.data);
  const int apart = b.rows / kStreams;
  for (int k = 0; k < apart; ++k)
    add_scaled_rows<kStreams>(a.at(0, k), rows, data + k * b.row_stride, b.row_stride, apart,
                              b.cols, acc);
  for (int k = apart * kStreams; k < b.rows; ++k)
    add_scaled_rows<1>(a.at(0, k), rows, data + k * b.row_stride, b.row_stride, 0, b.cols, acc);
}

inline void add_block(PackedA a, int rows, const Block& b, Accumulators acc) {
  with_float_type(b.type, [&](auto type) {
    if (b.col_stride == 1)
      add_dense_rows<decltype(type)>(a, rows, b, acc);
    else
      add_dense_cols<decltype(type)>(a, rows, b, acc);
  });
}

inline void multiply(const Gemm& p, const CpuTile& tile, Scratch& scratch, float* acc_data) {
  const PackedA a{scratch.a};
  const Accumulators acc = Accumulators::zeroed(acc_data, tile);
  for (int64_t k = 0; k < tile.k_size; k += kBlockK) {
    const int k_size = min<int64_t>(kBlockK, tile.k_size - k);
    pack_values(Part::of_a(p, tile, k, k_size), a);
    const Part b = Part::of_b(p, tile, k, k_size);
    if (b.is_plain()) {
      add_block(a, tile.rows, Block(b), acc);
      continue;
    }
    for_each_dequantized(b, kMinLines, [&](const Block& piece, int row, int col) {
      add_block({a.at(0, row)}, tile.rows, piece, {acc.at(0, col), acc.pitch});
    });
  }
  finish(p, tile, 0, 0, tile.rows, tile.cols, acc);
}

}  // namespace onednn_ops::cpu::gemv
