// The kinds of arithmetic in which a kernel multiplies, and when each is exact. With two 16-bit
// values in a lane, one instruction does twice the work.
#pragma once
#include "cpu/lane_simd.hpp"
#include "cpu/part.hpp"

namespace onednn_ops::cpu {

struct Floats {
  static constexpr bool kPairs = false, kScalesSums = false;

  ONEDNN_OPS_INLINE static Vec multiply_add(Vec sums, const float* a, Vec b) {
    return sums + *a * b;
  }
  ONEDNN_OPS_INLINE static Vec add(Vec sums, Vec more) { return sums + more; }
};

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
    const bool can_wait = tile.k == 0 && height >= kLeastSegment && is_power_of_two(height);
    suit = bfloat16_pairs_pay() && p.arithmetic != kInt32 && tile.depth >= 2 * kLanes &&
           BFloat16Pairs::may_hold(p.a.type, p.a_scaling) &&
           BFloat16Pairs::may_hold(p.b.type, {}) && (can_wait || !scales_wait);
  }
};

}  // namespace onednn_ops::cpu
