// Short names for the ABI's structs, and the few helpers that host and device code both need.
#pragma once
#include <cstdint>

#include "onednn_ops.h"

#define ONEDNN_OPS_INLINE [[gnu::always_inline]] inline
#define ONEDNN_OPS_INLINE_LAMBDA __attribute__((always_inline))

// Device code unrolls a loop to keep its array in registers. Host code vectorises it.
#ifdef __SYCL_DEVICE_ONLY__
#define ONEDNN_OPS_EACH_LANE _Pragma("unroll")
#else
#define ONEDNN_OPS_EACH_LANE _Pragma("omp simd")
#endif

namespace onednn_ops {

using std::int32_t;
using std::int64_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;

using Blocks = OnednnOpsBlocks;
using Context = OnednnOpsContext;
using Eltwise = OnednnOpsEltwise;
using Gate = OnednnOpsGate;
using Groups = OnednnOpsGroups;
using Matrix = OnednnOpsMatrix;
using Scaling = OnednnOpsScaling;
using Step = OnednnOpsStep;
#define ONEDNN_OPS_SHORT_NAME(Type, member) using Type = OnednnOps##Type;
ONEDNN_OPS_PROBLEMS(ONEDNN_OPS_SHORT_NAME)

template <class To, class From>
ONEDNN_OPS_INLINE To bit_cast(From value) {
  return __builtin_bit_cast(To, value);
}

// Both return `a` where either is NaN.
template <class T>
ONEDNN_OPS_INLINE constexpr T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
ONEDNN_OPS_INLINE constexpr T max(T a, T b) {
  return b > a ? b : a;
}

template <class T>
ONEDNN_OPS_INLINE constexpr T clamp(T value, T low, T high) {
#ifdef __SPIR__
  // Intel's GPU compiler makes this pattern a saturation, or a min and a max, which drop NaN.
  if (value != value) return value;
#endif
  return min(max(value, low), high);
}

template <class T, class Step>
ONEDNN_OPS_INLINE constexpr T ceil_div(T value, Step step) {
  return (value + step - 1) / step;
}

// For a value above zero.
template <class T>
ONEDNN_OPS_INLINE constexpr bool is_power_of_two(T value) {
  return (value & (value - 1)) == 0;
}

template <class T>
struct Division {
  T quotient, remainder;
};

// For value >= 0 and a vector-time divisor > 0. Intel's GPU compiler makes 64-bit division out of
// fp64, which some cards lack, so on a device the rare large case is long division.
template <class T>
ONEDNN_OPS_INLINE Division<T> divide(T value, T divisor) {
#ifdef __SYCL_DEVICE_ONLY__
  T quotient = 0;
  if (sizeof(T) == 4 || uint64_t(value | divisor) >> 32 == 0) {
    quotient = uint32_t(value) / uint32_t(divisor);
  } else {
#pragma nounroll
    for (int bit = 8 * sizeof(T) - 2; bit >= 0; --bit)
      if ((value - quotient * divisor) >> bit >= divisor) quotient |= T{1} << bit;
  }
  return {quotient, value - quotient * divisor};
#else
  return {value / divisor, value % divisor};
#endif
}

}  // namespace onednn_ops
