// Reads an operand's lanes into an array of the type that the ALU works in, and writes them back.
// Conversions follow 2_datatypes.md in IGC's documentation/visa. The loops have a fixed length, so
// that they vectorise.
#pragma once
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <type_traits>

#include "instruction.hpp"

namespace card {

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

template <class To, class From>
To bit_cast(From from) {
  return load<To>(&from);
}

template <class To, class From>
To convert(From value) {
  if constexpr (std::is_same_v<From, Half>) {
    return convert<To>(_cvtsh_ss(value.bits));
  } else if constexpr (std::is_same_v<From, BFloat>) {
    return convert<To>(bit_cast<float>(uint32_t{value.bits} << 16));
  } else if constexpr (std::is_same_v<To, Half>) {
    return {_cvtss_sh(float(value), _MM_FROUND_CUR_DIRECTION)};
  } else if constexpr (std::is_same_v<To, BFloat>) {  // always to the nearest
    const uint32_t bits = bit_cast<uint32_t>(float(value));
    return {
        uint16_t(value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    constexpr To kMin = std::numeric_limits<To>::min(), kMax = std::numeric_limits<To>::max();
    constexpr From kPastMax = 2 * From(kMax / 2 + 1);  // exact, in any rounding mode
    return value != value ? 0 : value <= From(kMin) ? kMin : value >= kPastMax ? kMax : To(value);
  } else {
    return To(value);
  }
}

// A stride of kAnyRegion asks for the operand's own region, which may be indirect.
inline constexpr int kAnyRegion = -1;

template <class Stored, int Stride>
Stored& element(uint8_t* registers, const Operand& operand, int lane) {
  if constexpr (Stride != kAnyRegion) {
    return reinterpret_cast<Stored*>(registers + operand.at)[lane * Stride];
  } else {
    const int row = lane >> __builtin_ctz(operand.width), column = lane & (operand.width - 1);
    int at = operand.at + (row * operand.vertical + column * operand.horizontal) * sizeof(Stored);
    if (operand.address_register >= 0) {
      const int word = operand.address_register + (operand.address_per_row ? row : 0);
      at = (at + load<uint16_t>(registers + kAddress + 2 * word)) & (kGeneralBytes - 1);
    }
    return *reinterpret_cast<Stored*>(registers + at);
  }
}

template <class T, int N, class Stored, int Stride>
void read_region(uint8_t* registers, const Operand& shared, void* lanes, uint32_t) {
  const Operand operand = shared;  // a copy, which the stores cannot change
  T* __restrict const to = static_cast<T*>(lanes);
  for (int l = 0; l < N; ++l) to[l] = convert<T>(element<Stored, Stride>(registers, operand, l));
}

template <class T, int N, class Stored>
void read_immediate(uint8_t*, const Operand& operand, void* lanes, uint32_t) {
  std::fill_n(static_cast<T*>(lanes), N, convert<T>(load<Stored>(&operand.immediate)));
}

// Eight 4-bit integers, or four floats with 3 bits of exponent and 4 of fraction.
template <class T, int N>
void read_packed_vector(uint8_t*, const Operand& operand, void* lanes, uint32_t) {
  T* const to = static_cast<T*>(lanes);
  for (int l = 0; l < N; ++l) {
    const int nibble = l % 8 * 4;
    const uint32_t byte = field(operand.immediate, l % 4 * 8 + 7, l % 4 * 8);
    const uint32_t size = byte & 0x7f ? ((byte & 0x7f) << 19) + (124 << 23) : 0;
    if (operand.type == kUV) to[l] = field(operand.immediate, nibble + 3, nibble);
    if (operand.type == kV) to[l] = signed_field(operand.immediate, nibble + 3, nibble);
    if (operand.type == kVF) to[l] = bit_cast<float>(byte >> 7 << 31 | size);
  }
}

template <class T, int N, class Stored, int Stride>
void write_region(uint8_t* registers, const Operand& shared, void* lanes, uint32_t enabled) {
  const Operand operand = shared;
  const T* __restrict const from = static_cast<T*>(lanes);
  const auto write = [&](int l) {
    element<Stored, Stride>(registers, operand, l) = convert<Stored>(from[l]);
  };
  if (enabled == (uint64_t{1} << N) - 1)
    for (int l = 0; l < N; ++l) write(l);
  else
    for (; enabled; enabled &= enabled - 1) write(__builtin_ctz(enabled));
}

// Calls `visit` with a value of the C++ type that stores the operand's elements.
template <class T, class Visit>
Transfer for_type(Type type, Visit visit) {
  switch (type) {
    case kUB:
      return visit(uint8_t{});
    case kB:
      return visit(int8_t{});
    case kUW:
      return visit(uint16_t{});
    case kW:
      return visit(int16_t{});
    case kUD:
      return visit(uint32_t{});
    case kD:
      return visit(int32_t{});
    case kUQ:
      return visit(uint64_t{});
    case kQ:
      return visit(int64_t{});
    default:
      break;
  }
  if constexpr (std::is_floating_point_v<T>) {
    if (type == kHF) return visit(Half{});
    if (type == kBF) return visit(BFloat{});
    if (type == kF) return visit(float{});
    if (type == kDF) return visit(double{});
  }
  throw Fault("unknown instruction");
}

// The distance between all neighbouring lanes, if there is just one.
inline int stride_of(const Operand& operand, int lanes) {
  if (operand.address_register >= 0) return kAnyRegion;
  if (lanes == 1) return 0;
  if (operand.width == 1) return operand.vertical;
  const bool is_even =
      operand.width >= lanes || operand.vertical == operand.width * operand.horizontal;
  return is_even ? operand.horizontal : kAnyRegion;
}

template <class T, int N>
Transfer reader_of(const Operand& operand, int lanes) {
  if (operand.type >= kUV) return read_packed_vector<T, N>;
  return for_type<T>(operand.type, [&](auto stored) -> Transfer {
    using Stored = decltype(stored);
    if (operand.is_immediate) return read_immediate<T, N, Stored>;
    const int stride = stride_of(operand, lanes);
    if (stride == 0) return read_region<T, N, Stored, 0>;
    if constexpr (N > 1) {
      if (stride == 1) return read_region<T, N, Stored, 1>;
      if (stride == 2) return read_region<T, N, Stored, 2>;
    }
    return read_region<T, N, Stored, kAnyRegion>;
  });
}

template <class T, int N>
Transfer writer_of(const Operand& operand, int lanes) {
  return for_type<T>(operand.type, [&](auto stored) -> Transfer {
    using Stored = decltype(stored);
    const int stride = stride_of(operand, lanes);
    if (stride == (N > 1)) return write_region<T, N, Stored, (N > 1)>;
    if constexpr (N > 1)
      if (stride == 2) return write_region<T, N, Stored, 2>;
    return write_region<T, N, Stored, kAnyRegion>;
  });
}

}  // namespace card
