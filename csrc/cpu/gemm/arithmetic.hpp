// The kinds of arithmetic in which a kernel multiplies, and when each is exact. With two 16-bit
// values in a lane, one instruction does twice the work.
#pragma once
#include "cpu/dequantize/part.hpp"
#include "cpu/simd/lanes.hpp"

namespace onednn_ops::cpu {

struct Floats {
  static constexpr bool kPairs = false, kScalesAccumulators = false;

  ONEDNN_OPS_INLINE static Vec multiply_add(Vec acc, const float* a, Vec b) { return acc + *a * b; }
  ONEDNN_OPS_INLINE static Vec add(Vec acc, Vec more) { return acc + more; }
};

struct Int16Pairs {
  static constexpr bool kPairs = true, kScalesAccumulators = false;

  ONEDNN_OPS_INLINE static Vec multiply_add(Vec acc, const float* a, Vec b) {
    return add(acc, Vec(int16_pairs(broadcast_bits(a), Words(b))));
  }
  ONEDNN_OPS_INLINE static Vec add(Vec acc, Vec more) { return Vec(Words(acc) + Words(more)); }

  struct Pairing {
    ONEDNN_OPS_INLINE Words operator()(Vec low, Vec high) {
      return (Words(to_integers(low)) & 0xffff) | Words(to_integers(high)) << 16;
    }
    bool exact() const { return true; }
  };
};

struct BFloat16Pairs : Floats {
  static constexpr bool kPairs = true, kScalesAccumulators = true;

  ONEDNN_OPS_INLINE static Vec multiply_add(Vec acc, const float* a, Vec b) {
    return add_bfloat16_pairs(acc, broadcast_bits(a), Words(b));
  }

  // Whether the operands' types are narrow enough that 16-bit pairs may be exact.
  static bool may_hold(int32_t type, const Scaling& scaling) {
    const Matrix& scales = scaling.scale.values;
    return (type == kBFloat16 || bits_of(type) <= 8) && (!scales.data || bits_of(scales.type) == 8);
  }

  // Detects inputs for which bfloat16 dot products would differ from float32 arithmetic: a value
  // that bfloat16 does not hold, or one so small that a sum could be subnormal.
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
      constexpr uint16_t kMin = (127 - 56) << 7;
      return !any((bits_ & 0xffff) | Words(min_bits_ < kMin - 1));
    }
    ONEDNN_OPS_INLINE Words noted(Words pairs) {
      const Halves below = (Halves(pairs) & 0x7fff) - 1;  // zero wraps to the top
      min_bits_ = below < min_bits_ ? below : min_bits_;
      return pairs;
    }

   private:
    Words bits_ = {};
    Halves min_bits_ = ~Halves{};
  };
};

// The fewest k that share a scale which is applied to their sum.
inline constexpr int kMinSegment = 32;

// Whether to try a tile in bfloat16 pairs. A scale of b that bfloat16 would round is applied to its
// block's accumulators instead.
struct PairsFor {
  bool suit, scales_wait;

  PairsFor(const Gemm& p, const Tile<int64_t>& tile)
      : scales_wait(!BFloat16Pairs::may_hold(p.b.type, p.b_scaling)) {
    const int64_t height = block_height(p.b_scaling.scale);
    const bool can_wait = tile.k == 0 && height >= kMinSegment && is_power_of_two(height);
    suit = bfloat16_pairs_pay() && p.arithmetic != kInt32 && tile.k_size >= 2 * kLanes &&
           BFloat16Pairs::may_hold(p.a.type, p.a_scaling) &&
           BFloat16Pairs::may_hold(p.b.type, {}) && (can_wait || !scales_wait);
  }
};

}  // namespace onednn_ops::cpu
