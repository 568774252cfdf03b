// Reads a low-precision operand in chunks: the 16 words that a work-item brings to dpas in a step.
//
// An operand is seen as [side, k], where a side is a row of a or a column of b. A 32-bit word holds
// consecutive k: two 16-bit floats, or four signed bytes. A chunk along k is 32 K-elements (64 for
// integers) of one side. A chunk across k is one word for each of 16 sides.
#pragma once
#include "common/scaling.hpp"
#include "sycl/gemm/xmx/intrinsics.hpp"

namespace onednn_ops::gpu::xmx {

// A vector's elements share a scale and a zero point. A chunk of floats is two vectors.
inline constexpr int kVectorLength = 16, kChunkLength = 32;
using Chunk = Pairs[2];

ONEDNN_OPS_INLINE Matrix transposed(const Matrix& m) {
  return {m.data, m.group_stride, m.col_stride, m.row_stride, m.type};
}
ONEDNN_OPS_INLINE Blocks transposed(const Blocks& b) {
  return {transposed(b.values), b.cols, b.rows};
}

struct Operand {
  Matrix elements;
  Scaling scaling;

  ONEDNN_OPS_INLINE static Operand a_of(const Gemm& p) { return {p.a, p.a_scaling}; }
  ONEDNN_OPS_INLINE static Operand b_of(const Gemm& p) {
    return {transposed(p.b), {transposed(p.b_scaling.zero_point), transposed(p.b_scaling.scale)}};
  }
};

// k >> this is k's block, if the size is a power of two or covers all of k.
ONEDNN_OPS_INLINE int shift_for(int64_t size) {
  return 31 - __builtin_clz(2 * uint32_t(min<int64_t>(size, 1 << 30)) - 1);
}

namespace detail {

template <int Count>
using WordsAt __attribute__((ext_vector_type(Count), may_alias, aligned(4))) = int;
using Bytes = int8_t __attribute__((ext_vector_type(4)));
using TwoHalves = uint16_t __attribute__((ext_vector_type(2)));
inline constexpr uint32_t kByteSigns = 0x80808080;

ONEDNN_OPS_INLINE const char* address_in(const Matrix& matrix, int64_t offset) {
  const auto address =
      reinterpret_cast<std::uintptr_t>(matrix.data) + (offset * bits_of(matrix.type) >> 3);
  return (const char*)reinterpret_cast<const __attribute__((opencl_global)) char*>(address);
}

template <int Count>
ONEDNN_OPS_INLINE auto words_at(const char* from) {
  return *reinterpret_cast<const WordsAt<Count>*>(from);
}

// Element `index` of `packed`, less `point` if it is an unsigned integer. These are the values that
// widen() gives, but for e4m3's NaN, in fewer instructions: a GPU pays extra for parts of a word.
template <int32_t Type>
ONEDNN_OPS_INLINE float element_of(Pairs packed, int index, float point) {
  constexpr int kBits = bits_of(Type);
  const uint32_t word = packed[index * kBits / 32];
  const int at = index * kBits % 32;
  if constexpr (Type == kUInt8 || Type == kUInt4) {
    // Masked in place, the code's bits are the integer part of a float32 power of two's mantissa.
    const uint32_t power = (127 + 23 - at % 16) << 23, mask = ((1 << kBits) - 1) << at % 16;
    return bit_cast<float>(power | (word >> at / 16 * 16 & mask)) -
           (bit_cast<float>(power) + point);
  } else if constexpr (Type == kFloat8E5M2) {
    return widen(Float16{bit_cast<TwoHalves>(word << (8 - at % 16) & 0xff00ff00)[at / 16]});
  } else {
    // The fields move to a float32's, subnormal or not, and a factor makes up for the bias.
    constexpr int kGap = Type == kFloat8E4M3 ? 4 : 6;
    constexpr uint32_t kMask = 1u << 31 | ((1 << (kBits - 1)) - 1) << (32 - kBits - kGap);
    const int32_t top = word << (32 - kBits - at);
    return bit_cast<float>(top >> kGap & kMask) * (Type == kFloat8E4M3 ? 0x1p120f : 0x1p126f);
  }
}

// One side's scales or zero points.
class BlockLine {
 public:
  ONEDNN_OPS_INLINE BlockLine(const Blocks& blocks, int group, int side)
      : present_(blocks.values.data),
        type_(blocks.values.type),
        shift_(shift_for(blocks.cols)),
        stride_(blocks.values.col_stride) {
    if (present_) first_ = address_in(blocks.values, offset_of(blocks, group, side, 0));
  }

  // For two vectors, `Apart` along k. `load(matrix, offset)`.
  template <int Apart, class Load>
  ONEDNN_OPS_INLINE void read(uint32_t k, float (&values)[2], Load load) const {
    if (!present_) return;
    const Matrix line{const_cast<char*>(first_), 0, 0, 0, type_};
    const uint32_t offset = (k >> shift_) * stride_;
    values[0] = values[1] = load(line, offset);
    if (shift_ == __builtin_ctz(Apart)) values[1] = load(line, offset + stride_);
  }

 private:
  const bool present_;
  const int32_t type_, shift_;
  const uint32_t stride_;
  const char* first_ = nullptr;
};

}  // namespace detail

// A work-item's place in an operand, which moves `Step` along k at a time.
template <bool AlongK, int PerWord, int Step>
class ChunkCursor {
 public:
  ONEDNN_OPS_INLINE ChunkCursor(const Matrix& elements, int group, int side, int k)
      : from_(detail::address_in(elements, offset_of(elements, group, side, k))),
        pitch_(elements.col_stride * bits_of(elements.type) >> 3),
        step_(elements.col_stride * bits_of(elements.type) * (Step / 8)) {}

  // The chunk that is so many steps on must exist.
  ONEDNN_OPS_INLINE void prefetch(int steps) const {
    ONEDNN_OPS_EACH_FRAGMENT
    for (int line = 0; line < (AlongK ? 1 : PerWord); ++line)
      isa::prefetch(from_ + (steps * step_ + line * pitch_));
  }

  ONEDNN_OPS_INLINE void advance() { from_ += step_; }

 protected:
  const char* from_;
  const int64_t pitch_, step_;  // bytes from one k to the next, and from step to step
};

// Gives the values that elements of any type stand for, rounded to `Type`.
template <int32_t Type, bool AlongK, int Step>
class FloatReader : public ChunkCursor<AlongK, 2, Step> {
  using Cursor = ChunkCursor<AlongK, 2, Step>;
  using TwoHalves = detail::TwoHalves;
  using Cursor::from_, Cursor::pitch_;

 public:
  // Unless it is `wide`, the operand is read an element at a time.
  ONEDNN_OPS_INLINE FloatReader(const Operand& x, bool wide, int group, int side, int k)
      : Cursor(x.elements, group, side, k),
        type_(x.elements.type),
        wide_(wide),
        odd_(is_4_bit(type_) & side & x.elements.row_stride),
        along_(AlongK ? x.elements.col_stride : x.elements.row_stride),
        between_(x.elements.col_stride * (AlongK ? kVectorLength : 1)),
        points_(x.scaling.zero_point, group, side),
        scales_(x.scaling.scale, group, side) {}

  ONEDNN_OPS_INLINE void read(int k, int, Chunk& chunk) const {
    if (type_ == Type) return copy(chunk);
    Pairs packed = wide_ ? load() : gather();
    constexpr int kApart = AlongK ? kVectorLength : 1;
    float points[2] = {}, scales[2] = {1, 1};
    points_.template read<kApart>(
        k, points, [](const Matrix& m, int64_t at) { return float(load_integer(m, at)); });
    scales_.template read<kApart>(k, scales,
                                  [](const Matrix& m, int64_t at)
                                      ONEDNN_OPS_INLINE_LAMBDA { return load_number(m, at); });

    const auto dequantize = [&](auto type) ONEDNN_OPS_INLINE_LAMBDA {
      const auto value = [&](int index) ONEDNN_OPS_INLINE_LAMBDA {
        const int vector = index / kVectorLength;
        return isa::round<Type>(detail::element_of<type>(packed, index, points[vector]) *
                                scales[vector]);
      };
      ONEDNN_OPS_EACH_FRAGMENT
      for (int i = 0; i < 16; ++i)
        chunk[i / 8][i % 8] =
            bit_cast<int>(TwoHalves{value(index_of(i, 0)), value(index_of(i, 1))});
    };
    if (type_ == kUInt4) return dequantize(Constant<kUInt4>{});
    if (type_ == kFloat4E2M1) return dequantize(Constant<kFloat4E2M1>{});
    if (type_ == kFloat8E4M3)
      return dequantize(Constant<kFloat8E4M3>{}), restore_nans(packed, chunk);
    if (type_ == kFloat8E5M2) return dequantize(Constant<kFloat8E5M2>{});
    if (type_ == kInt8) packed ^= int(detail::kByteSigns), points[0] += 128, points[1] += 128;
    dequantize(Constant<kUInt8>{});
  }

 private:
  template <int32_t Value>
  using Constant = std::integral_constant<int32_t, Value>;

  // The element that makes half of a chunk's word.
  ONEDNN_OPS_INLINE static int index_of(int word, int half) {
    return AlongK ? 2 * word + half : word + kVectorLength * half;
  }

  ONEDNN_OPS_INLINE static void restore_nans(Pairs packed, Chunk& chunk) {
    // Only NaN's magnitude carries into its byte's top bit.
    const Pairs carried = (packed & 0x7f7f7f7f) + 0x01010101;
    uint32_t any = 0;
    ONEDNN_OPS_EACH_FRAGMENT
    for (int i = 0; i < 8; ++i) any |= carried[i];
    if (__builtin_expect(!(any & detail::kByteSigns), true)) return;
    ONEDNN_OPS_EACH_FRAGMENT
    for (int i = 0; i < kChunkLength; ++i) {
      const int index = index_of(i / 2, i % 2);
      const bool is_nan = carried[index / 4] >> index % 4 * 8 & 0x80;
      chunk[i / 16][i / 2 % 8] |= is_nan ? 0x7fff << i % 2 * 16 : 0;
    }
  }

  ONEDNN_OPS_INLINE const char* second_vector(int bits) const {
    return from_ + (AlongK ? kVectorLength * bits / 8 : pitch_);
  }

  ONEDNN_OPS_INLINE void copy(Chunk& chunk) const {
    const Pairs first = detail::words_at<8>(from_), second = detail::words_at<8>(second_vector(16));
    if constexpr (AlongK) {
      chunk[0] = first, chunk[1] = second;
    } else {
      ONEDNN_OPS_EACH_FRAGMENT
      for (int i = 0; i < 16; ++i)
        chunk[i / 8][i % 8] = bit_cast<int>(TwoHalves{bit_cast<TwoHalves>(+first[i / 2])[i % 2],
                                                      bit_cast<TwoHalves>(+second[i / 2])[i % 2]});
    }
  }

  ONEDNN_OPS_INLINE Pairs load() const {
    Pairs packed = {};
    if (!is_4_bit(type_)) {
      packed.lo = detail::words_at<4>(from_);
      packed.hi = detail::words_at<4>(second_vector(8));
    } else if (AlongK) {
      packed.lo = detail::words_at<4>(from_);
    } else {
      packed.s01 = detail::words_at<2>(from_);
      packed.s23 = detail::words_at<2>(second_vector(4));
    }
    return packed;
  }

  ONEDNN_OPS_INLINE Pairs gather() const {
    const int halved = is_4_bit(type_), bits = 8 >> halved;
    Pairs packed = {};
#pragma nounroll
    for (int first = 0; first < kChunkLength; first += 4) {
      uint32_t at = odd_ + first % kVectorLength * along_ + first / kVectorLength * between_,
               four = 0;
      ONEDNN_OPS_EACH_FRAGMENT
      for (int i = 0; i < 4; ++i, at += along_)
        four |= (uint8_t(from_[at >> halved]) >> (at & halved) * 4 & ((1u << bits) - 1))
                << i * bits;
      ONEDNN_OPS_EACH_FRAGMENT
      for (int i = 0; i < 8; ++i)
        packed[i] |= i == first * bits / 32 ? four << first * bits % 32 : 0;
    }
    return packed;
  }

  const int32_t type_;
  const bool wide_;
  const uint32_t odd_, along_,
      between_;  // in elements: to the first, within a vector, to the second
  const detail::BlockLine points_, scales_;
};

// Gives 8-bit integers as signed ones, so a uint8 and its zero point both lose 128.
template <bool AlongK, int Step>
class IntegerReader : public ChunkCursor<AlongK, 4, Step> {
  using Cursor = ChunkCursor<AlongK, 4, Step>;
  using Cursor::from_, Cursor::pitch_;

 public:
  ONEDNN_OPS_INLINE IntegerReader(const Operand& x, bool, int group, int side, int k)
      : Cursor(x.elements, group, side, k),
        flip_(x.elements.type == kUInt8 ? detail::kByteSigns : 0) {}

  // What lies past `k_size` is zero.
  ONEDNN_OPS_INLINE void read(int k, int k_size, Chunk& chunk) const {
    if constexpr (AlongK) {
      chunk[0] = detail::words_at<8>(from_) ^ flip_;
      chunk[1] = k + kChunkLength < k_size ? detail::words_at<8>(from_ + kChunkLength) ^ flip_ : 0;
    } else {
      Words lines[4] = {};
      if (k < k_size) {
        ONEDNN_OPS_EACH_FRAGMENT
        for (int i = 0; i < 4; ++i) lines[i] = detail::words_at<4>(from_ + i * pitch_) ^ flip_;
      }
      ONEDNN_OPS_EACH_FRAGMENT
      for (int side = 0; side < 16; ++side) {
        detail::Bytes word;
        ONEDNN_OPS_EACH_FRAGMENT
        for (int i = 0; i < 4; ++i)
          word[i] = bit_cast<detail::Bytes>(+lines[i][side / 4])[side % 4];
        chunk[side / 8][side % 8] = bit_cast<int>(word);
      }
    }
  }

 private:
  const int flip_;
};

ONEDNN_OPS_INLINE bool has_zero_point(const Operand& x) {
  return x.elements.type == kUInt8 || x.scaling.zero_point.values.data;
}

// That of a side's elements as IntegerReader gives them.
ONEDNN_OPS_INLINE uint32_t zero_point_of(const Operand& x, int group, int side) {
  const Blocks& points = x.scaling.zero_point;
  const uint32_t point =
      points.values.data ? load_integer(points.values, offset_of(points, group, side, 0)) : 0;
  return point - (x.elements.type == kUInt8 ? 128 : 0);
}

ONEDNN_OPS_INLINE int32_t sum_of_bytes(const Chunk& chunk) {
  int32_t sum = 0;
  ONEDNN_OPS_EACH_FRAGMENT
  for (int i = 0; i < 64; ++i) sum += bit_cast<detail::Bytes>(+chunk[i / 32][i / 4 % 8])[i % 4];
  return sum;
}

}  // namespace onednn_ops::gpu::xmx
