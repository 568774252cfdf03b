// Moves vectors of elements of any type, integers and the 8-bit and 4-bit floats too. It is far
// more code than access.hpp, so only the low-precision kernels have it.
#pragma once
#include "common/access.hpp"

namespace onednn_ops {

ONEDNN_OPS_INLINE constexpr bool is_float(int32_t type) { return type <= kFloat16; }
ONEDNN_OPS_INLINE constexpr bool is_4_bit(int32_t type) { return type >= kFloat4E2M1; }
ONEDNN_OPS_INLINE constexpr bool is_small_integer(int32_t type) {
  return type == kInt8 || type == kUInt8 || type == kUInt4;
}

ONEDNN_OPS_INLINE constexpr int bits_of(int32_t type) {
  if (type == kInt64) return 64;
  return is_4_bit(type) ? 4 : type >= kInt8 ? 8 : type == kInt32 ? 32 : 8 * float_bytes(type);
}

// Calls `body` with a value of the type that `type` names, for those of 8 to 32 bits.
template <class Body>
ONEDNN_OPS_INLINE void with_type(int32_t type, Body body) {
  if (is_float(type))
    with_float_type(type, body);
  else if (type == kUInt8)
    body(uint8_t{});
  else if (type == kE8M0)
    body(E8M0{});
  else if (type == kFloat8E4M3)
    body(Float8E4M3{});
  else if (type == kInt8)
    body(int8_t{});
  else if (type == kFloat8E5M2)
    body(Float8E5M2{});
  else
    body(int32_t{});
}

namespace detail {

// Loading and converting are separate steps, so that their switch cases add up and do not multiply.
// A device compiler takes minutes otherwise. Past `count`, the last element is read again.
template <class T, int N>
ONEDNN_OPS_INLINE void load_bits(const T* from, int64_t stride, int count, uint32_t (&bits)[N]) {
  if (N > 1 && count >= N && stride == 1 && Vector<T, N>::fits(from)) {
    Vector<T, N> vector;
    vector.read(from);
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) bits[i] = vector.elements[i];
  } else {
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) bits[i] = from[min(i, count - 1) * stride];
  }
}

template <int N>
ONEDNN_OPS_INLINE void load_nibbles(const uint8_t* bytes, int64_t offset, int64_t stride, int count,
                                    uint32_t (&bits)[N]) {
  using Packed = Vector<uint8_t, ceil_div(N, 2)>;
  if (N > 1 && count >= N && stride == 1 && !(offset & 1) && Packed::fits(bytes + (offset >> 1))) {
    Packed vector;
    vector.read(bytes + (offset >> 1));
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) bits[i] = vector.elements[i / 2] >> i % 2 * 4 & 15;
  } else {
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) {
      const int64_t at = offset + min(i, count - 1) * stride;
      bits[i] = bytes[at >> 1] >> (at & 1) * 4 & 15;
    }
  }
}

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 1, uint8_t,
                                  std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>;

}  // namespace detail

// Each element is in the low bits of its word.
template <int N>
ONEDNN_OPS_INLINE void widen_bits(int32_t stored, const uint32_t (&bits)[N], float (&values)[N]) {
  if (stored == kFloat4E2M1) {
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) values[i] = widen_e2m1(bits[i]);
  } else {
    // with_type takes uint4 for int32, which gives the same values.
    with_type(stored, [&](auto type) ONEDNN_OPS_INLINE_LAMBDA {
      using T = decltype(type);
      ONEDNN_OPS_EACH_LANE
      for (int i = 0; i < N; ++i) values[i] = widen(bit_cast<T>(detail::BitsOf<T>(bits[i])));
    });
  }
}

// As load_vector, but an int64 matrix is for load_integer alone.
template <int N>
ONEDNN_OPS_INLINE void load_numbers(const Matrix& matrix, int64_t offset, int64_t stride, int count,
                                    float (&values)[N]) {
  uint32_t bits[N] = {};
  const int size = count > 0 ? bits_of(matrix.type) : 0;
  if (size == 4)
    detail::load_nibbles(static_cast<const uint8_t*>(matrix.data), offset, stride, count, bits);
  else if (size == 8)
    detail::load_bits(static_cast<const uint8_t*>(matrix.data) + offset, stride, count, bits);
  else if (size == 16)
    detail::load_bits(static_cast<const uint16_t*>(matrix.data) + offset, stride, count, bits);
  else if (size == 32)
    detail::load_bits(static_cast<const uint32_t*>(matrix.data) + offset, stride, count, bits);

  widen_bits(matrix.type, bits, values);
  ONEDNN_OPS_EACH_LANE
  for (int i = 0; i < N; ++i) values[i] = i < count ? values[i] : 0.f;
}

// For the types of 8 to 32 bits.
ONEDNN_OPS_INLINE float load_number(const Matrix& matrix, int64_t offset) {
  float value;
  with_type(matrix.type, [&](auto type) ONEDNN_OPS_INLINE_LAMBDA {
    value = widen(static_cast<const decltype(type)*>(matrix.data)[offset]);
  });
  return value;
}

// Of an int64, the low half.
ONEDNN_OPS_INLINE int32_t load_integer(const Matrix& matrix, int64_t offset) {
  if (matrix.type == kUInt8) return static_cast<const uint8_t*>(matrix.data)[offset];
  if (matrix.type == kInt8) return static_cast<const int8_t*>(matrix.data)[offset];
  return static_cast<const int32_t*>(matrix.data)[offset << (matrix.type == kInt64)];
}

// Rounds and saturates, to any type of 8 to 32 bits.
template <int N>
ONEDNN_OPS_INLINE void store_numbers(const Matrix& matrix, int64_t offset, int count,
                                     const float (&values)[N], int64_t stride = 1) {
  uint32_t bits[N];
  with_type(matrix.type, [&](auto type) ONEDNN_OPS_INLINE_LAMBDA {
    using T = decltype(type);
    Vector<T, N> vector;
    vector.narrow_from(values);
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) bits[i] = bit_cast<detail::BitsOf<T>>(vector.elements[i]);
  });
  const auto store = [&](auto type) ONEDNN_OPS_INLINE_LAMBDA {
    using T = decltype(type);
    Vector<T, N> vector;
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) vector.elements[i] = bits[i];
    vector.write(static_cast<T*>(matrix.data) + offset, count, stride);
  };
  const int size = bits_of(matrix.type);
  size == 8 ? store(uint8_t{}) : size == 16 ? store(uint16_t{}) : store(uint32_t{});
}

}  // namespace onednn_ops
