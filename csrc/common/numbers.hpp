// Moves runs of elements of any type, integers and the 8-bit and 4-bit floats too. It is far more
// code than access.hpp, so only the low-precision kernels have it.
#pragma once
#include "common/access.hpp"

namespace onednn_ops {

ONEDNN_OPS_INLINE constexpr bool is_float(int32_t type) { return type <= kFloat16; }
ONEDNN_OPS_INLINE constexpr bool is_4_bit(int32_t type) { return type >= kFloat4E2M1; }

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

// As load_run, but an int64 matrix is for load_integer alone.
template <int N>
ONEDNN_OPS_INLINE void load_numbers(const Matrix& matrix, int64_t offset, int64_t stride, int count,
                                    float (&values)[N]) {
  if (!is_4_bit(matrix.type))
    return with_type(matrix.type, [&](auto type) ONEDNN_OPS_INLINE_LAMBDA {
      load_run(static_cast<const decltype(type)*>(matrix.data) + offset, stride, count, values);
    });

  const uint8_t* const bytes = static_cast<const uint8_t*>(matrix.data);
  using Packed = Run<uint8_t, ceil_div(N, 2)>;
  uint32_t codes[N];
  if (N > 1 && count >= N && stride == 1 && !(offset & 1) && Packed::fits(bytes + (offset >> 1))) {
    Packed run;
    run.read(bytes + (offset >> 1));
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) codes[i] = run.elements[i / 2] >> i % 2 * 4;
  } else {
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) {
      const int64_t at = offset + i * stride;
      codes[i] = i < count ? bytes[at >> 1] >> (at & 1) * 4 : 0;
    }
  }
  if (matrix.type == kUInt4) {
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) values[i] = int32_t(codes[i] & 15);
  } else {
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) values[i] = widen_e2m1(codes[i]);
  }
}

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
  with_type(matrix.type, [&](auto type) ONEDNN_OPS_INLINE_LAMBDA {
    store_run(static_cast<decltype(type)*>(matrix.data) + offset, count, values, stride);
  });
}

}  // namespace onednn_ops
