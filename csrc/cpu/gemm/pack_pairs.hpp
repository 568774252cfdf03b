// Packs an operand of any type as pairs of 16-bit values. Each k is paired with k + kLanes, which
// takes no shuffle.
#pragma once
#include "cpu/dequantize/dequantize.hpp"
#include "cpu/gemm/arithmetic.hpp"
#include "cpu/simd/amx.hpp"

namespace onednn_ops::cpu {

// How many pairs `k_size` values make.
inline int paired_k_size(int k_size) {
  return k_size / (2 * kLanes) * kLanes + min(k_size % (2 * kLanes), kLanes);
}

inline constexpr int kPieceLength = kPieceSize / kMaxLines;

// Pairs the values of a block with dense rows, along the rows or else down the columns.
template <class Pairing, class T, class Layout>
bool pair_up(const Block& block, bool along, Layout to) {
  Pairing pair;
  const int rows = block.rows, cols = block.cols;
  const auto put = [&](int row, int col, Words pairs)
                       ONEDNN_OPS_INLINE_LAMBDA { store(to.at(row, col), Vec(pairs)); };
  if (along) {
    for (int i = 0; i < rows; ++i) {
      const T* const row = block.row<T>(i);
      int j = 0;
      for (; j + 2 * kLanes <= cols; j += 2 * kLanes) {
        if constexpr (std::is_same_v<T, BFloat16>) {
          __builtin_prefetch(row + j + kPieceLength, 0, 2);
          put(i, j / 2, pair(row + j));
        } else {
          put(i, j / 2, pair(load(row + j), load(row + j + kLanes)));
        }
      }
      if (j < cols)
        put(i, j / 2, pair(load(row + j, cols - j), load(row + j + kLanes, cols - j - kLanes)));
    }
    return pair.exact();
  }
  // AMX finishes a block too quickly to hide the prefetch of the next one.
  const int64_t ahead = has_amx() ? kMaxLines * block.row_stride : 0;
  for (int i = 0; i < paired_k_size(rows); ++i) {
    const int first = i + i / kLanes * kLanes;
    const bool alone = first + kLanes >= rows;
    const T* const low = block.row<T>(first);
    const T* const high = alone ? low : block.row<T>(first + kLanes);
    int j = 0;
    if constexpr (std::is_same_v<T, BFloat16>)
      for (; !alone && j + 2 * kLanes <= cols; j += 2 * kLanes) {
        Words zipped[2];
        if (ahead)
          __builtin_prefetch(low + j + ahead, 0, 2), __builtin_prefetch(high + j + ahead, 0, 2);
        zip_halves(Halves(load_bits(low + j)), Halves(load_bits(high + j)), zipped);
        put(i, j, pair.noted(zipped[0]));
        put(i, j + kLanes, pair.noted(zipped[1]));
      }
    for (; j < cols; j += kLanes)
      put(i, j, pair(load(low + j, cols - j), alone ? Vec{} : load(high + j, cols - j)));
  }
  return pair.exact();
}

// As pack_values, with k along the part's rows or else down its columns. False if it was not exact.
template <class Arithmetic, class Layout>
bool pack_pairs(const Part& part, bool k_along_rows, Layout to) {
  using Pairing = typename Arithmetic::Pairing;
  bool exact = true;
  const auto pack_piece = [&](auto type, const Block& block, int row, int col) {
    using T = decltype(type);
    const Layout place{k_along_rows ? to.at(row, col / 2) : to.at(row / 2, col)};
    if (block.col_stride == 1)
      return void(exact &= pair_up<Pairing, T>(block, k_along_rows, place));

    // Transposing the pairs takes half the shuffles that the values would.
    using Lines = Panels<kPieceLength, kPieceLength, kMaxLines>;
    alignas(kCacheLine) float words[Lines::kPanelFloats];
    exact &= pair_up<Pairing, T>(block.transposed(), !k_along_rows, Lines{words});
    const Block lines(words, Lines::kPitch, k_along_rows ? paired_k_size(block.cols) : block.cols,
                      k_along_rows ? block.rows : paired_k_size(block.rows));
    pack(lines.transposed(), place);
  };

  if constexpr (std::is_same_v<Arithmetic, BFloat16Pairs>) {
    const bool down = part.has_dense_cols();
    if (part.is_plain() && (down || part.matrix.col_stride == 1)) {
      const Part whole = down ? part.transposed() : part;
      for (int i = 0; i < whole.rows; i += kMaxLines)
        for (int j = 0; j < whole.cols; j += kPieceLength) {
          const Block block(whole.piece(i, j, kMaxLines, kPieceLength));
          pack_piece(BFloat16{}, down ? block.transposed() : block, down ? j : i, down ? i : j);
        }
      return exact;
    }
  }
  for_each_dequantized(part, kMaxLines, [&](const Block& block, int row, int col) {
    pack_piece(float{}, block, row, col);
  });
  return exact;
}

}  // namespace onednn_ops::cpu
