// The blocked kernel's kinds of arithmetic. With two 16-bit values in a lane, one instruction does
// twice the work. Both operands pair each k with k + kLanes, which takes no shuffle.
#pragma once
#include "cpu/expand.hpp"
#include "cpu/lane_simd.hpp"

namespace onednn_ops::cpu {

struct Floats {
  static constexpr bool kPairs = false, kScalesSums = false;

  ONEDNN_OPS_INLINE static Vec multiply_add(Vec sums, const float* a, Vec b) {
    return sums + *a * b;
  }
  ONEDNN_OPS_INLINE static Vec add(Vec sums, Vec more) { return sums + more; }
};

ONEDNN_OPS_INLINE Words broadcast_bits(const float* from) {
  return Words{} + *reinterpret_cast<const uint32_t*>(from);
}

struct Int16Pairs {
  static constexpr bool kPairs = true, kScalesSums = false;

  ONEDNN_OPS_INLINE static Vec multiply_add(Vec sums, const float* a, Vec b) {
    return add(sums, Vec(int16_pairs(broadcast_bits(a), Words(b))));
  }
  ONEDNN_OPS_INLINE static Vec add(Vec sums, Vec more) { return Vec(Words(sums) + Words(more)); }

  struct Pairing {
    ONEDNN_OPS_INLINE Words operator()(Vec low, Vec high) {
      return (Words(to_integers(low)) & 0xffff) | Words(to_integers(high)) << 16;
    }
    bool exact() const { return true; }
  };
};

struct BFloat16Pairs : Floats {
  static constexpr bool kPairs = true, kScalesSums = true;

  ONEDNN_OPS_INLINE static Vec multiply_add(Vec sums, const float* a, Vec b) {
    return add_bfloat16_pairs(sums, broadcast_bits(a), Words(b));
  }

  // Whether the values have few enough bits to be worth a try.
  static bool may_hold(int32_t type, const Scaling& scaling) {
    const Matrix& scales = scaling.scale.values;
    return (type == kBFloat16 || bits_of(type) <= 8) && (!scales.data || bits_of(scales.type) == 8);
  }

  // It notes what would make the result differ from float32 arithmetic's: a value that bfloat16
  // does not hold, or one so small that a sum could be subnormal.
  class Pairing {
   public:
    ONEDNN_OPS_INLINE Words operator()(Vec low, Vec high) {
      bits_ |= Words(low) | Words(high);
      const Words pair = Words(low) >> 16 | Words(high);
      const Halves below = (Halves(pair) & 0x7fff) - 1;  // zero wraps to the top
      least_ = below < least_ ? below : least_;
      return pair;
    }
    ONEDNN_OPS_INLINE bool exact() const {
      // From 2^-56 on, products are multiples of 2^-126.
      constexpr uint16_t kLeast = (127 - 56) << 7;
      return !any((bits_ & 0xffff) | Words(least_ < kLeast - 1));
    }

   private:
    Words bits_ = {};
    Halves least_ = ~Halves{};
  };
};

// How many pairs `depth` values make.
inline int paired_depth(int depth) {
  return depth / (2 * kLanes) * kLanes + lesser(depth % (2 * kLanes), kLanes);
}

// Pairs the values of a block with dense rows, along the rows or else down the columns.
template <class Pairing, class T>
bool pair_up(const Block& block, bool along, float* to, int pitch) {
  Pairing pair;
  const int rows = block.rows, cols = block.cols;
  if (along) {
    for (int i = 0; i < rows; ++i) {
      const T* const row = block.row<T>(i);
      float* const out = to + i * pitch;
      int j = 0;
      for (; j + 2 * kLanes <= cols; j += 2 * kLanes)
        store(out + j / 2, Vec(pair(load(row + j), load(row + j + kLanes))));
      if (j < cols)
        store(out + j / 2,
              Vec(pair(load(row + j, cols - j), load(row + j + kLanes, cols - j - kLanes))));
    }
    return pair.exact();
  }
  for (int i = 0; i < paired_depth(rows); ++i) {
    const int first = i + i / kLanes * kLanes;
    const bool alone = first + kLanes >= rows;
    const T *const low = block.row<T>(first), *const high =
                                                  alone ? low : block.row<T>(first + kLanes);
    for (int j = 0; j < cols; j += kLanes)
      store(to + i * pitch + j,
            Vec(pair(load(low + j, cols - j), alone ? Vec{} : load(high + j, cols - j))));
  }
  return pair.exact();
}

// As pack_values, with k along the part's rows or else down its columns. False if it was not exact.
template <class Arithmetic, class Layout>
bool pack_pairs(const Part& part, bool k_along_rows, Layout to) {
  constexpr int kLength = kPieceSize / kMostLines;
  bool exact = true;
  const auto pack_piece = [&](const Block& block, int row, int col) {
    alignas(kCacheLine) float words[kPieceSize / 2];
    const bool down = block.col_stride != 1, along = down != k_along_rows;
    const Block lines = down ? block.transposed() : block;
    const int pitch = along ? kLength / 2 : kLength;
    using Pairing = typename Arithmetic::Pairing;
    exact &= block.type == kBFloat16 ? pair_up<Pairing, BFloat16>(lines, along, words, pitch)
                                     : pair_up<Pairing, float>(lines, along, words, pitch);
    const Block pairs(words, pitch, along ? lines.rows : paired_depth(lines.rows),
                      along ? paired_depth(lines.cols) : lines.cols);
    pack(down ? pairs.transposed() : pairs,
         Layout{k_along_rows ? to.at(row, col / 2) : to.at(row / 2, col)});
  };

  const bool down = part.has_dense_cols();
  if (!part.is_plain() || !(down || part.matrix.col_stride == 1)) {
    for_each_expanded(part, kMostLines, pack_piece);
    return exact;
  }
  const int height = down ? kLength : kMostLines, width = down ? kMostLines : kLength;
  for (int row = 0; row < part.rows; row += height)
    for (int col = 0; col < part.cols; col += width)
      pack_piece(Block(part.piece(row, col, height, width)), row, col);
  return exact;
}

}  // namespace onednn_ops::cpu
