// The product for tiles of few rows, where reading b is the whole cost. b is widened in registers
// as it streams past, in its own memory order, and only a is packed. The sums are float32, and b is
// dense along either dimension, at any alignment.
#pragma once
#include "cpu/expand.hpp"
#include "cpu/sums.hpp"

namespace onednn_ops::cpu::streaming {

inline constexpr int kMostRows = 12, kDepth = 4096;
using PackedA = Panels<kDepth, kDepth + 16, 32>;

struct Scratch {
  alignas(kCacheLine) float a[PackedA::kPanelFloats];
};

inline bool suits(const Product& p, const CpuTile& tile) {
  return tile.rows <= kMostRows && p.arithmetic != kInt32 &&
         (p.b.row_stride == 1 || p.b.col_stride == 1);
}

// Sums of `Rows` rows with 4 columns that are dense along k, prefetching `ahead` elements on.
template <int Rows, class T>
ONEDNN_OPS_INLINE void dot_products(const float* a, const T* const (&cols)[4], int depth,
                                    int64_t ahead, Sums sums) {
  Vec acc[Rows][4];
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) acc[i][j] = Vec{};

  const auto step = [&](int k, int count) ONEDNN_OPS_INLINE_LAMBDA {
    Vec weights[4];
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) weights[j] = load(cols[j] + k, count);
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const Vec x = load(a + i * PackedA::kPitch + k);
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) acc[i][j] += x * weights[j];
    }
  };
  constexpr int kLine = kCacheLine / sizeof(T);
  int k = 0;
  for (; k + kLine <= depth; k += kLine) {
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) __builtin_prefetch(cols[j] + k + ahead, 0, 2);
#pragma GCC unroll 4
    for (int part = 0; part < kLine; part += kLanes) step(k + part, kLanes);
  }
#pragma GCC unroll 1
  for (; k < depth; k += kLanes) step(k, depth - k);

#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) add_lane_sums(acc[i], sums.at(i, 0));
}

template <class T>
void add_dense_cols(PackedA a, int rows, const Block& b, Sums sums) {
  constexpr int kRowsAtOnce = kRegisters == 32 ? 6 : 2;
  const T* data = reinterpret_cast<const T*>(b.data);
  // Four columns far apart make four long streams, which the hardware prefetches best.
  const int quarter = ceil_div(b.cols, 4);
  for (int col = 0; col < quarter; ++col) {
    // Past the last column it is read again, for sums that are never stored.
    const T* cols[4];
    for (int j = 0; j < 4; ++j)
      cols[j] = data + lesser(col + j * quarter, b.cols - 1) * b.col_stride;
    alignas(16) float totals[kMostRows][4] = {};
    for (int row = 0; row < rows; row += kRowsAtOnce)
      with_constant<kRowsAtOnce>(rows - row, [&](auto height) {
        dot_products<height>(a.at(row, 0), cols, b.rows, b.col_stride, {totals[row], 4});
      });
    for (int row = 0; row < rows; ++row)
      for (int j = 0; j < 4; ++j) *sums.at(row, col + j * quarter) += totals[row][j];
  }
}

// Adds `Depth` rows of b, `apart` rows from each other and each scaled by its element of a, to
// every row of sums.
template <int Depth, class T>
ONEDNN_OPS_INLINE void add_scaled_rows(const float* a, int rows, const T* b, int64_t pitch,
                                       int apart, int cols, Sums sums) {
  const auto step = [&](int col, int count) ONEDNN_OPS_INLINE_LAMBDA {
    Vec weights[Depth][2];
#pragma GCC unroll 8
    for (int k = 0; k < Depth; ++k) {
      const T* from = b + k * apart * pitch + col;
#pragma GCC unroll 2
      for (unsigned byte = 0; byte < 2 * kLanes * sizeof(T); byte += kCacheLine)
        __builtin_prefetch(from + 2 * pitch + byte / sizeof(T), 0, 2);
      weights[k][0] = load(from, count);
      weights[k][1] = load(from + kLanes, count - kLanes);
    }
    for (int row = 0; row < rows; ++row) {
      float* sum = sums.at(row, col);
      Vec low = load(sum), high = load(sum + kLanes);
#pragma GCC unroll 8
      for (int k = 0; k < Depth; ++k) {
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
void add_dense_rows(PackedA a, int rows, const Block& b, Sums sums) {
  constexpr int kStreams = kRegisters / 4;
  const T* data = reinterpret_cast<const T*>(b.data);
  const int apart = b.rows / kStreams;
  for (int k = 0; k < apart; ++k)
    add_scaled_rows<kStreams>(a.at(0, k), rows, data + k * b.row_stride, b.row_stride, apart,
                              b.cols, sums);
  for (int k = apart * kStreams; k < b.rows; ++k)
    add_scaled_rows<1>(a.at(0, k), rows, data + k * b.row_stride, b.row_stride, 0, b.cols, sums);
}

inline void add_block(PackedA a, int rows, const Block& b, Sums sums) {
  with_float_type(b.type, [&](auto type) {
    if (b.col_stride == 1)
      add_dense_rows<decltype(type)>(a, rows, b, sums);
    else
      add_dense_cols<decltype(type)>(a, rows, b, sums);
  });
}

inline void multiply(const Product& p, const CpuTile& tile, Scratch& scratch, float* sums_data) {
  const PackedA a{scratch.a};
  const Sums sums = Sums::zeroed(sums_data, tile);
  for (int64_t k = 0; k < tile.depth; k += kDepth) {
    const int depth = lesser<int64_t>(kDepth, tile.depth - k);
    pack_values(Part::of_a(p, tile, k, depth), a);
    const Part b = Part::of_b(p, tile, k, depth);
    if (b.is_plain()) {
      add_block(a, tile.rows, Block(b), sums);
      continue;
    }
    for_each_expanded(b, kFewestLines, [&](const Block& piece, int row, int col) {
      add_block({a.at(0, row)}, tile.rows, piece, {sums.at(0, col), sums.pitch});
    });
  }
  finish(p, tile, 0, 0, tile.rows, tile.cols, sums);
}

}  // namespace onednn_ops::cpu::streaming
