// What kernels need to hold inline virtual ISA.
#pragma once
#include <type_traits>

#include "common/base.hpp"

#ifdef __SYCL_DEVICE_ONLY__
#define ONEDNN_OPS_VISA(...) asm volatile(__VA_ARGS__)
#else
#define ONEDNN_OPS_VISA(...) __builtin_trap()
#endif

namespace onednn_ops::gpu::xmx {

template <class Component, int N>
using VectorOf __attribute__((ext_vector_type(N))) = Component;

// Calls `body` with each of 0 to Count - 1 as a compile-time constant, as an immediate must be.
template <int Count, int First = 0, class Body>
ONEDNN_OPS_INLINE void each(Body body) {
  if constexpr (First < Count) {
    body(std::integral_constant<int, First>{});
    each<Count, First + 1>(body);
  }
}

}  // namespace onednn_ops::gpu::xmx
