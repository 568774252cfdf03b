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

ONEDNN_OPS_INLINE Words broadcast_bits(const void* from) {
  uint32_t bits;
  std::memcpy(&bits, from, sizeof(bits));
  return Words{} + bits;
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
      return noted(Words(low) >> 16 | Words(high));
    }
    ONEDNN_OPS_INLINE Words operator()(const BFloat16* two_vectors) {
      const Words order = each_lane<Words>([](uint32_t i) { return i | (i + kLanes) << 16; });
      return noted(look_up_halves(Halves(load_bits(two_vectors)), Halves(order)));
    }
    ONEDNN_OPS_INLINE bool exact() const {
      // From 2^-56 on, products are multiples of 2^-126.
      constexpr uint16_t kLeast = (127 - 56) << 7;
      return !any((bits_ & 0xffff) | Words(least_ < kLeast - 1));
    }
    ONEDNN_OPS_INLINE Words noted(Words pairs) {
      const Halves below = (Halves(pairs) & 0x7fff) - 1;  // zero wraps to the top
      least_ = below < least_ ? below : least_;
      return pairs;
    }

   private:
    Words bits_ = {};
    Halves least_ = ~Halves{};
  };
};

// The fewest k that share a scale which is applied to their sum.
inline constexpr int kLeastSegment = 32;

// Whether a tile is worth trying in pairs of bfloat16. A scale of b that bfloat16 would round can
// wait for its block's sums.
struct PairsFor {
  bool suit, scales_wait;

  PairsFor(const Product& p, const Tile<int64_t>& tile)
      : scales_wait(!BFloat16Pairs::may_hold(p.b.type, p.b_scaling)) {
    const int64_t height = block_height(p.b_scaling.scale);
    const bool can_wait = tile.k == 0 && height >= kLeastSegment && !(height & (height - 1));
    suit = bfloat16_pairs_pay() && p.arithmetic != kInt32 && tile.depth >= 2 * kLanes &&
           BFloat16Pairs::may_hold(p.a.type, p.a_scaling) &&
           BFloat16Pairs::may_hold(p.b.type, {}) && (can_wait || !scales_wait);
  }
};

// How many pairs `depth` values make.
inline int paired_depth(int depth) {
  return depth / (2 * kLanes) * kLanes + lesser(depth % (2 * kLanes), kLanes);
}

inline constexpr int kPieceLength = kPieceSize / kMostLines;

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
  for (int i = 0; i < paired_depth(rows); ++i) {
    const int first = i + i / kLanes * kLanes;
    const bool alone = first + kLanes >= rows;
    const T* const low = block.row<T>(first);
    const T* const high = alone ? low : block.row<T>(first + kLanes);
    int j = 0;
    if constexpr (std::is_same_v<T, BFloat16>)
      for (; !alone && j + 2 * kLanes <= cols; j += 2 * kLanes) {
        Words zipped[2];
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
    using Lines = Panels<kPieceLength, kPieceLength, kMostLines>;
    alignas(kCacheLine) float words[Lines::kPanelFloats];
    exact &= pair_up<Pairing, T>(block.transposed(), !k_along_rows, Lines{words});
    const Block lines(words, Lines::kPitch, k_along_rows ? paired_depth(block.cols) : block.cols,
                      k_along_rows ? block.rows : paired_depth(block.rows));
    pack(lines.transposed(), place);
  };

  if constexpr (std::is_same_v<Arithmetic, BFloat16Pairs>) {
    const bool down = part.has_dense_cols();
    if (part.is_plain() && (down || part.matrix.col_stride == 1)) {
      const Part whole = down ? part.transposed() : part;
      for (int i = 0; i < whole.rows; i += kMostLines)
        for (int j = 0; j < whole.cols; j += kPieceLength) {
          const Block block(whole.piece(i, j, kMostLines, kPieceLength));
          pack_piece(BFloat16{}, down ? block.transposed() : block, down ? j : i, down ? i : j);
        }
      return exact;
    }
  }
  for_each_expanded(part, kMostLines, [&](const Block& block, int row, int col) {
    pack_piece(float{}, block, row, col);
  });
  return exact;
}

}  // namespace onednn_ops::cpu
