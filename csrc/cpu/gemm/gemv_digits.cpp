#include "cpu/gemm/gemv_digits.hpp"

#include "cpu/dequantize/lane_dequantizers.hpp"
#include "cpu/gemm/gemv_stored_blocks.hpp"

namespace onednn_ops::cpu::gemv_quantized {
namespace {

constexpr int kInLane = 16, kDigitStep = kInLane * kLanes, kDigits = 3;
// What each digit counts. These are the largest that int16 holds.
constexpr int16_t kPlaces[kDigits] = {1, 128, -32768};
// Twice an e2m1 value, plus this, is an unsigned byte.
constexpr int kE2M1Point = 12;

struct DigitStep {
  Bytes digits[kDigits][4];  // for the low and the high nibbles of a lane's two words
  Words point_factor;        // what a zero point takes away, divided by that point
  Vec unit;
};
static_assert(sizeof(DigitStep) <= kDigitStep * sizeof(float));

// For the elements that their own step could not hold whole. They lie in the next row.
struct ExtraSteps {
  static constexpr int kMax = kBlockK / kDigitStep / 2, kFrom = PackedA::kPitch;
  DigitStep steps[kMax];
  int k[kMax], count;
};
static_assert(sizeof(ExtraSteps) <= PackedA::kPitch * sizeof(float));

// A step's codes are two vectors. A lane takes two neighbouring words, from the same 16 bytes of
// either, which x86 does in one instruction.
constexpr int first_word(int lane) { return lane % 4 / 2 * kLanes + lane / 4 * 4 + lane % 2 * 2; }
template <int Second>
struct WordOfLane {
  static constexpr int of(int lane) { return first_word(lane) + Second; }
};
struct InLaneOrder {
  static constexpr int of(int lane) { return first_word(lane) / 2; }
};

struct Layout {
  static constexpr int kStep = kDigitStep;
  static constexpr uint32_t first_element(int lane) { return first_word(lane) * 8; }
};

// As StoredBlocks, for any blocks.
template <bool Integers>
struct WidenedBlocks {
  static constexpr bool kIntegers = Integers, kStored = false;
  // A batch repeats each zero point in four bytes, and 0x01010101 * -255 is 1.
  static constexpr uint32_t kPointInverse = -255;
  const ColumnValues points, scales;
  const Words first_element = each_lane<Words>(Layout::first_element);

  ONEDNN_OPS_INLINE WidenedBlocks(const Batch& batch, int col)
      : points(batch.points, 0, col, kDigitStep), scales(batch.scales, 0, col, kDigitStep) {}
  ONEDNN_OPS_INLINE Vec spread(const ColumnValues& values, int stream, int64_t k) const {
    return look_up(load(values.at(stream, k)), first_element >> values.shift);
  }
  ONEDNN_OPS_INLINE Words point(int stream, int64_t k) const {
    return Words(spread(points, stream, k));
  }
  ONEDNN_OPS_INLINE Vec scale(int stream, int64_t k) const { return spread(scales, stream, k); }
};

template <int Odd>
struct EveryOther {
  static constexpr int of(int lane) { return 2 * lane + Odd; }
};

// Afterwards, values[i] has each lane's element i.
ONEDNN_OPS_INLINE void load_by_lane(const float* from, Vec (&values)[kInLane]) {
  for (int i = 0; i < kInLane; ++i) values[i] = load(from + i * kLanes);
#pragma GCC unroll 4
  for (int apart = 1; apart < kInLane; apart *= 2)
#pragma GCC unroll 16
    for (int i = 0; i < kInLane; ++i)
      if (!(i & apart)) mix<EveryOther<0>, EveryOther<1>>(values[i], values[i + apart]);
  for (Vec& value : values) value = permute<InLaneOrder>(value);
}

// Takes the leading 22 bits of each lane out of `values`. Returns whether anything is left, as it
// always is of an infinity or a NaN.
template <class Values>
ONEDNN_OPS_INLINE bool take_digits(Vec (&values)[kInLane], DigitStep& to) {
  constexpr uint32_t kExponent = 0x7f800000;
  const Ints least = Ints{} - (255 << 14);  // below this, the highest digit would be 128
  Words top = Words{} + (27 << 23);         // no unit is subnormal
  for (const Vec& value : values)
    top = top > (Words(value) & kExponent) ? top : Words(value) & kExponent;
  const Vec unit = Vec(top - (21 << 23)), inverse = Vec(((254 + 21) << 23) - top);

  Words digits[kDigits][4] = {}, sum = {}, left = {};
#pragma GCC unroll 16
  for (int i = 0; i < kInLane; ++i) {
    Ints whole = to_integers(top == kExponent ? Vec{} : values[i] * inverse);
    whole = whole > least ? whole : least;
    values[i] -= to_floats(whole) * unit;
    left |= Words(values[i]) << 1, sum += Words(whole);
    const Ints own[kDigits] = {whole & 127, whole >> 7, -((whole + (1 << 14)) >> 15)};
    for (int d = 0; d < kDigits; ++d)
      digits[d][i / 8 * 2 + i % 2] |= Words(own[d] & 0xff) << i % 8 / 2 * 8;
  }
  std::memcpy(to.digits, digits, sizeof(digits));
  to.point_factor = sum * (Values::kIntegers ? Values::kPointInverse : kE2M1Point);
  to.unit = Values::kIntegers ? unit : unit * 0.5f;
  return any(left);
}

// False if too many steps would be extra.
template <class Values>
bool split_row(const float* from, int k_size, float* to) {
  ExtraSteps& extra = *reinterpret_cast<ExtraSteps*>(to + ExtraSteps::kFrom);
  extra.count = 0;
  for (int k = 0; k < k_size; k += kDigitStep) {
    Vec values[kInLane];
    load_by_lane(from + k, values);
    for (DigitStep* step = reinterpret_cast<DigitStep*>(to + k);
         take_digits<Values>(values, *step);) {
      if (extra.count >= max(k_size / kDigitStep / 2, 1)) return false;
      extra.k[extra.count] = k;
      step = &extra.steps[extra.count++];
    }
  }
  return true;
}

template <class Values>
bool add_batch(const float* a, const Batch& batch, Accumulators acc, int apart) {
  const ExtraSteps& extra = *reinterpret_cast<const ExtraSteps*>(a + ExtraSteps::kFrom);
  static const Bytes kTable = [] {
    Bytes table = {};
    for (int i = 0; i < 4 * kLanes; ++i) table[i] = kE2M1Point + int(2 * widen_e2m1(i % 16));
    return table;
  }();
  const Bytes table = kTable;
  const int64_t stream_bytes = batch.stream_bytes, k_size = batch.k_size;

  for (int col = 0; col < batch.cols; ++col) {
    const Values blocks(batch, col);
    const uint8_t* const bytes = batch.bytes + col * batch.column_bytes;
    Vec sums[kStreams] = {};
    const auto add = [&](const DigitStep* step, int64_t k) ONEDNN_OPS_INLINE_LAMBDA {
#pragma GCC unroll 4
      for (int j = 0; j < kStreams; ++j) {
        asm volatile("" : "+r"(step));  // reading the digits again is better than spilling them
        const uint8_t* const from = bytes + j * stream_bytes + uint64_t(k) / 2;
        Vec words[] = {load_bits(from), load_bits(from + sizeof(Vec))};
        mix<WordOfLane<0>, WordOfLane<1>>(words[0], words[1]);
        Bytes codes[4];
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          codes[i] = nibbles(Bytes(words[i / 2]), i % 2);
          if (!Values::kIntegers) codes[i] = look_up_near(table, codes[i]);
        }
        const auto products = [&](int digit) ONEDNN_OPS_INLINE_LAMBDA {
          Halves pairs = {};
#pragma GCC unroll 4
          for (int i = 0; i < 4; ++i) pairs += byte_pairs(codes[i], step->digits[digit][i]);
          return int16_pairs(Words(pairs), Words(SignedHalves{} + kPlaces[digit]));
        };
        Words sum = products(0) + products(1) + products(2);
        sum -= Values::kIntegers ? blocks.point(j, k) * step->point_factor : step->point_factor;
        sums[j] += to_floats(Ints(sum)) * step->unit * blocks.scale(j, k);
        keep_in_order(sums[j]);
      }
    };
    const uint8_t* const ahead = bytes + batch.bytes_ahead;
#pragma GCC unroll 1
    for (int64_t k = 0; k < k_size; k += kDigitStep) {
#pragma GCC unroll 4
      for (int j = 0; j < kStreams; ++j)
        for (int at = 0; at < kDigitStep / 2; at += kCacheLine)
          __builtin_prefetch(ahead + j * stream_bytes + uint64_t(k) / 2 + at, 0, 2);
      add(reinterpret_cast<const DigitStep*>(a + k), k);
    }
#pragma GCC unroll 1
    for (int i = 0; i < extra.count; ++i) add(&extra.steps[i], extra.k[i]);

    float totals[kStreams] = {};
    reduce_lanes(sums, totals);
    for (int j = 0; j < kStreams; ++j) *acc.at(0, col + j * apart) += totals[j];
  }
  return true;
}

template <class Values>
int prepare(const float* row, int k_size, PackedA to, Kernels& kernels) {
  if (!split_row<Values>(row, k_size, to.at(0, 0))) return 0;
  kernels = {{add_batch<Values>}, 1, to, Values::kStored};
  return k_size;
}

}  // namespace

int prepare_digits(const Gemm& p, const Part& b, const float* row, PackedA to, Kernels& kernels) {
  if constexpr (kLanes >= 8) {
    const bool is_16_bit = is_float(p.a.type) && p.a.type != kFloat32;
    const int k_size = b.cols / kDigitStep * kDigitStep;
    if (!is_16_bit) return 0;
    const auto with = [&](auto* blocks) {
      return prepare<std::remove_pointer_t<decltype(blocks)>>(row, k_size, to, kernels);
    };
    const bool stored = can_read_stored(b);
    if (b.matrix.type == kUInt4)
      return stored ? with((StoredBlocks<true, Layout>*)nullptr)
                    : with((WidenedBlocks<true>*)nullptr);
    if (b.matrix.type == kFloat4E2M1)
      return stored ? with((StoredBlocks<false, Layout>*)nullptr)
                    : with((WidenedBlocks<false>*)nullptr);
  }
  return 0;
}

}  // namespace onednn_ops::cpu::gemv_quantized
