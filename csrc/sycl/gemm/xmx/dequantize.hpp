// Dequantizes weights in the registers of the lane that brings them to dpas.
//
// The results are those of chunks.hpp: the exact value, rounded once. For bfloat16, integer
// instructions make a fragment of the codes, and mixed-type multiply-adds scale and round it.
#pragma once
#include "sycl/gemm/xmx/chunks.hpp"

namespace onednn_ops::gpu::xmx {

inline constexpr int kPackedStep = 64, kSlicesOfStep = kPackedStep / kFragmentK;

// A type of element, and the scales that a lane has for one step. kBFloat16 stands for both
// 16-bit types. With one scale, its block may span many steps.
template <int32_t ElementType, int32_t ScaleType = kFloat32, int Scales = 0>
struct Format {
  static constexpr int32_t kElement = ElementType, kScale = ScaleType;
  static constexpr int kScales = Scales, kBits = bits_of(ElementType);
  static constexpr bool kHasZeroPoint = ElementType == kUInt4;
};

template <class... All>
struct FormatList {
  // Calls `body(its place, format)` for each in turn, until it returns true.
  template <class Body>
  ONEDNN_OPS_INLINE static void find(Body body) {
    int place = 0;
    (void)(body(place++, All{}) || ...);
  }
};
// Each has a loop of its own. The first is for floats.
using Formats =
    FormatList<Format<kBFloat16>, Format<kUInt4, kBFloat16, 2>, Format<kUInt4, kBFloat16, 1>,
               Format<kFloat4E2M1, kE8M0, 2>, Format<kFloat4E2M1, kFloat8E4M3, 4>, Format<kInt8>,
               Format<kFloat8E4M3>, Format<kFloat8E4M3, kE8M0, 2>, Format<kFloat8E4M3, kFloat32, 1>,
               Format<kFloat8E5M2>, Format<kFloat8E5M2, kE8M0, 2>>;

// A lane's scales or zero points, `Count` of `Bits` bits for a step, which one load gives.
template <int Bits, int Count, int Lanes>
class StepValues {
 public:
  StepValues() = default;

  ONEDNN_OPS_INLINE StepValues(const Blocks& blocks, int group, int col)
      : shift_(Count > 1 ? __builtin_ctz(kPackedStep) : shift_for(blocks.rows)),
        line_((col >> shift_for(blocks.cols)) * uint32_t(blocks.values.col_stride) * (Bits / 8)),
        first_(reinterpret_cast<std::uintptr_t>(blocks.values.data) +
               uint64_t{uint32_t(group)} * uint32_t(blocks.values.group_stride) * (Bits / 8)) {}

  ONEDNN_OPS_INLINE uint32_t read(uint32_t k) const {
    const uint32_t offset = line_ + (k >> shift_) * (Bits * Count / 8);
    return isa::load_widened<Bits * Count, Lanes>(first_ + offset);
  }

 private:
  int shift_;
  uint32_t line_;  // in bytes from the group's first
  std::uintptr_t first_;
};

// A value for each lane, as two registers in which it lies beside both halves of the lane's words.
using Doubled = VectorOf<float, 2>;

template <int Lanes>
ONEDNN_OPS_INLINE Doubled doubled([[maybe_unused]] float value) {
  VectorOf<int, 2> both = {};
  ONEDNN_OPS_VISA(
      "mov (M1_NM, %2) %0(0,0)<1> %1(0,0)<1;2,0>\n" : "=rw"(both) : "rw"(bit_cast<int>(value)),
      "P"(2 * Lanes));
  return bit_cast<Doubled>(both);
}

// Whether any lane's value is infinite. SYCL's any_of_group takes three times the instructions.
template <int Lanes>
ONEDNN_OPS_INLINE bool any_is_infinite(float value) {
  const auto lanes = sycl::ext::oneapi::this_work_item::get_sub_group();
  if constexpr (Lanes != 16) return sycl::any_of_group(lanes, sycl::isinf(value));
  int any = 0;
  ONEDNN_OPS_VISA(
      "{\n.decl IS v_type=P num_elts=16\n"
      "cmp.eq (M1_NM, 16) IS (abs)%1(0,0)<1;1,0> 0x7f800000:f\n"
      ".decl BITS v_type=G type=uw num_elts=1\n"
      "mov (M1_NM, 1) BITS(0,0)<1> IS\n"
      "mov (M1_NM, 1) %0(0,0)<1> BITS(0,0)<0;1,0>\n}\n" : "=rw"(any) : "rw"(value));
  return sycl::group_broadcast(lanes, any, 0);
}

// Gives a lane's 64 weights of a step as fragments of b. A `Tight` kernel has no registers for a
// branch beside 8-bit codes, so it treats all their scales as large.
template <class F, int32_t Type, int Lanes, bool Tight>
class Dequantizer {
  static constexpr bool kE2M1 = F::kElement == kFloat4E2M1, kE4M3 = F::kElement == kFloat8E4M3;
  static constexpr bool kInPairs = Type == kBFloat16;

 public:
  using Codes = Pairs[min(F::kBits, 8) / 4];  // a step's; of floats, half a step's
  // nvfp4's weights come so much too small, or their factors would overflow.
  static constexpr float kSumFactor = kInPairs && F::kScale == kFloat8E4M3 ? 512 : 1;

  // The slices come in order. `scales` and `points` are the step's.
  template <int Slice>
  ONEDNN_OPS_INLINE Pairs fragment(const Codes& codes, uint32_t scales, uint32_t points,
                                   bool has_float16_scales) {
    constexpr int kWords = F::kBits / 2, kFirst = Slice * kWords % 8;
    const Pairs words = codes[Slice * kWords / 8 % 2];
    if constexpr (F::kScales > 0 && Slice * F::kScales % kSlicesOfStep == 0)
      begin_block(Slice * F::kScales / kSlicesOfStep, scales, points, has_float16_scales);
    if constexpr (F::kScale == kFloat8E4M3 && Slice == 0) note_nans(scales);
    if constexpr (kE4M3) {
      ONEDNN_OPS_EACH_FRAGMENT
      for (int i = 0; i < kWords; ++i) note_nans(words[kFirst + i]);
    }
    if constexpr (F::kBits == 16) {
      return words;
    } else if constexpr (kInPairs) {
      Pairs values = as_bfloat16<kFirst>(words);
      if ((Tight && kE4M3 && F::kScales) || __builtin_expect(is_large_, false))
        values = scaled(values, doubled<Lanes>(kRebias));
      return F::kScales || kE4M3 ? scaled(values, factors_) : values;
    } else {
      const auto value = [&](int i) ONEDNN_OPS_INLINE_LAMBDA {
        return isa::round<Type>(element(words, kFirst * 32 / F::kBits + i));
      };
      Pairs pairs;
      ONEDNN_OPS_EACH_FRAGMENT
      for (int i = 0; i < 8; ++i)
        pairs[i] = bit_cast<int>(detail::TwoHalves{value(2 * i), value(2 * i + 1)});
      return pairs;
    }
  }

  // e4m3's NaN is dequantized as a number. One NaN makes NaN of all its column's results.
  ONEDNN_OPS_INLINE bool met_nan() const { return carries_ & detail::kByteSigns; }

 private:
  static constexpr float kOffset = 128;  // a bfloat16 whose lowest bits count integers
  // A small float's fields move to a bfloat16's, subnormal or not, and this makes up for the bias.
  static constexpr float kRebias = kE2M1 ? 0x1p126f : kE4M3 ? 0x1p120f : 1;

  ONEDNN_OPS_INLINE void note_nans(uint32_t word) { carries_ |= (word & 0x7f7f7f7f) + 0x01010101; }

  ONEDNN_OPS_INLINE void begin_block(int i, uint32_t scales, uint32_t points, bool is_float16) {
    if constexpr (F::kScale == kFloat32) {
      scale_ = bit_cast<float>(scales);
    } else if constexpr (F::kScale == kE8M0) {
      scale_ = widen(E8M0{uint8_t(scales >> 8 * i)});
    } else if constexpr (F::kScale == kFloat8E4M3) {
      scale_ = detail::element_of<kFloat8E4M3>(Pairs(scales), i, 0);
    } else {
      const uint16_t bits = scales >> 16 * i;
      scale_ = is_float16 ? widen(Float16{bits}) : widen(BFloat16{bits});
    }
    point_ = uint8_t(points >> 8 * i);
    if constexpr (kInPairs && F::kHasZeroPoint) {
      // 2^23 plus the zero point, which saves a conversion.
      const float raised = bit_cast<float>(0x4b000000 | (points >> 8 * i & 0xff));
      // The term is exact, as a 16-bit scale has few bits.
      factors_ = doubled<Lanes>(scale_),
      terms_ = doubled<Lanes>((0x1p23f - kOffset - raised) * scale_);
    } else if constexpr (kInPairs) {
      const float factor = scale_ * (kRebias / kSumFactor);
      is_large_ = (Tight && kE4M3) ||
                  ((kE2M1 || kE4M3) && kSumFactor == 1 && any_is_infinite<Lanes>(factor));
      factors_ = doubled<Lanes>(is_large_ ? scale_ : factor);
    }
  }

  ONEDNN_OPS_INLINE float element(Pairs words, int index) const {
    if constexpr (F::kElement == kInt8)
      return bit_cast<detail::Bytes>(+words[index / 4])[index % 4];
    else
      return detail::element_of<F::kElement>(words, index, point_) * scale_;
  }

#define EIGHT(EACH) EACH(0) EACH(1) EACH(2) EACH(3) EACH(4) EACH(5) EACH(6) EACH(7)
#define FOUR_PAIRS(EACH) EACH(0) EACH(2) EACH(4) EACH(6)

  // The codes of 16 k from word `First` on, as bfloat16: plus kOffset, over kRebias, or as they
  // are.
  template <int First>
  ONEDNN_OPS_INLINE Pairs as_bfloat16(Pairs words) const {
    Pairs values = {};
    // Each half of a word gets its own element's byte, and a shift of its own.
#define WIDEN(...)                                                                         \
  ONEDNN_OPS_VISA(                                                                         \
      "{\n.decl OUT v_type=G type=w num_elts=%6 alias=<%0, 0>\n"                           \
      ".decl BYTES v_type=G type=b num_elts=%4 alias=<%1, %2>\n"                           \
      ".decl SHIFTS v_type=G type=w num_elts=2 alias=<%3, 0>\n" __VA_ARGS__                \
      "}\n" : "=rw"(values) : "rw"(words),                                                 \
      "P"(4 * Lanes * First), "rw"(constants_), "P"(2 * Lanes * F::kBits), "P"(2 * Lanes), \
      "P"(16 * Lanes))
#define NIBBLES(shift, r, word, at) \
  shift " (M1_NM, %5) OUT(" #r ",0)<1> BYTES(" #word "," #at ")<4;2,0> SHIFTS(0,0)<0;2,1>\n"
#define OF_NIBBLES(shift) \
  NIBBLES(shift, 0, 0, 0) \
  NIBBLES(shift, 1, 0, 1) \
  NIBBLES(shift, 2, 0, 2) \
  NIBBLES(shift, 3, 0, 3) \
  NIBBLES(shift, 4, 1, 0) NIBBLES(shift, 5, 1, 1) NIBBLES(shift, 6, 1, 2) NIBBLES(shift, 7, 1, 3)
#define BYTES(r, word, at, by) \
  "shl (M1_NM, %5) OUT(" #r ",0)<1> BYTES(" #word "," #at ")<4;2,1> " #by ":w\n"
#define OF_BYTES(EACH) \
  EACH(0, 0, 0)        \
  EACH(1, 0, 2) EACH(2, 1, 0) EACH(3, 1, 2) EACH(4, 2, 0) EACH(5, 2, 2) EACH(6, 3, 0) EACH(7, 3, 2)
#define E4M3(r, word, at) BYTES(r, word, at, 4)
#define SPREAD(r) "asr (M1_NM, %5) OUT(" #r ",0)<1> OUT(" #r ",0)<1;1,0> 6:w\n"
#define MASK(r) "and (M1_NM, %5) %0(" #r ",0)<1> %0(" #r ",0)<1;1,0> %3(0,1)<0;1,0>\n"
#define OFFSET(r) \
  "bfn.xf8 (M1_NM, %5) %0(" #r ",0)<1> %0(" #r ",0)<1;1,0> %3(0,1)<0;1,0> %3(0,2)<0;1,0>\n"
// Through float32, from bytes or from the float16 whose upper half is an e5m2.
#define CONVERTING                                                                           \
  ".decl WIDE v_type=G type=f num_elts=%5 align=GRF\n.decl BF v_type=G type=bf num_elts=%6 " \
  "alias=<%0, 0>\n.decl HF v_type=G type=hf num_elts=%6 alias=<%0, 0>\n"
#define ROUND(r) "mov (M1_NM, %5) BF(" #r ",0)<1> WIDE(0,0)<1;1,0>\n"
#define INT8(r, word, at) "mov (M1_NM, %5) WIDE(0,0)<1> BYTES(" #word "," #at ")<4;2,1>\n" ROUND(r)
#define E5M2(r, word, at) \
  BYTES(r, word, at, 8) "mov (M1_NM, %5) WIDE(0,0)<1> HF(" #r ",0)<1;1,0>\n" ROUND(r)
    if constexpr (F::kElement == kInt8)
      WIDEN(CONVERTING OF_BYTES(INT8));
    else if constexpr (F::kElement == kFloat8E5M2)
      WIDEN(CONVERTING OF_BYTES(E5M2));
    else if constexpr (kE2M1)
      WIDEN(OF_NIBBLES("shl") EIGHT(SPREAD) FOUR_PAIRS(MASK));
    else if constexpr (kE4M3)
      WIDEN(OF_BYTES(E4M3) FOUR_PAIRS(MASK));
    else
      WIDEN(OF_NIBBLES("asr") FOUR_PAIRS(OFFSET));
#undef E5M2
#undef INT8
#undef ROUND
#undef CONVERTING
#undef OFFSET
#undef MASK
#undef SPREAD
#undef E4M3
#undef OF_BYTES
#undef BYTES
#undef OF_NIBBLES
#undef NIBBLES
#undef WIDEN
    return values;
  }

  // values * factors, plus the zero point's terms, in float32 and rounded.
  ONEDNN_OPS_INLINE Pairs scaled(Pairs values, [[maybe_unused]] Doubled factors) const {
#define AS_BFLOAT16 "{\n.decl BF v_type=G type=bf num_elts=%2 alias=<%0, 0>\n"
#define MAD(r) "mad (M1_NM, %1) BF(" #r ",0)<1> %3(0,0)<1;1,0> BF(" #r ",0)<1;1,0> %4(0,0)<1;1,0>\n"
#define MUL(r) "mul (M1_NM, %1) BF(" #r ",0)<1> BF(" #r ",0)<1;1,0> %3(0,0)<1;1,0>\n"
    if constexpr (F::kHasZeroPoint)
      ONEDNN_OPS_VISA(AS_BFLOAT16 EIGHT(MAD) "}\n" : "+rw"(values) : "P"(2 * Lanes),
                      "P"(16 * Lanes), "rw"(factors), "rw"(terms_));
    else
      ONEDNN_OPS_VISA(AS_BFLOAT16 EIGHT(MUL) "}\n" : "+rw"(values) : "P"(2 * Lanes),
                      "P"(16 * Lanes), "rw"(factors));
#undef MUL
#undef MAD
#undef AS_BFLOAT16
    return values;
  }
#undef FOUR_PAIRS
#undef EIGHT

  // Lanes 0 to 2 have WIDEN's shifts, its mask and kOffset. The compiler would set plain constants
  // anew for each fragment.
  ONEDNN_OPS_INLINE static int constants() {
    constexpr int kShifts = kE2M1 ? 12 | 8 << 16 : 4 << 16;
    constexpr int kMask = kE2M1 ? 0x81c081c0 : kE4M3 ? 0x87f087f0 : 0x000f000f;
    const int lane = sycl::ext::oneapi::this_work_item::get_sub_group().get_local_linear_id();
    return lane == 0 ? kShifts : lane == 1 ? kMask : 0x43004300;
  }

  const int constants_ = constants();
  float scale_ = 1, point_ = 0;
  Doubled factors_ = kInPairs && !F::kScales ? doubled<Lanes>(kRebias) : Doubled{};
  Doubled terms_;
  bool is_large_ = false;  // a scale times kRebias overflows, so they take two steps
  uint32_t carries_ = 0;
};

}  // namespace onednn_ops::gpu::xmx
