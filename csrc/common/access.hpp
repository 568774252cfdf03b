// Moves a run of up to N elements between a matrix of any float type and float32 values.
#pragma once
#include "common/formats.hpp"

namespace onednn_ops {

ONEDNN_OPS_INLINE int64_t offset_of(const Matrix& matrix, int64_t group, int64_t row, int64_t col) {
  return group * matrix.group_stride + row * matrix.row_stride + col * matrix.col_stride;
}

ONEDNN_OPS_INLINE char* address_of(const Matrix& matrix, int64_t offset) {
  return static_cast<char*>(matrix.data) + offset * float_bytes(matrix.type);
}

// N elements as one access. A GPU needs that access to be aligned.
template <class T, int N>
struct Run {
#ifdef __SYCL_DEVICE_ONLY__
  static constexpr int kAlignment = lesser<int>(sizeof(T) * N, 16);
#else
  static constexpr int kAlignment = 1;
#endif
  T elements[N];

  ONEDNN_OPS_INLINE static bool fits(const void* address) {
    return reinterpret_cast<std::uintptr_t>(address) % kAlignment == 0;
  }
  ONEDNN_OPS_INLINE void read(const void* from) {
    __builtin_memcpy(elements, __builtin_assume_aligned(from, kAlignment), sizeof(elements));
  }
  ONEDNN_OPS_INLINE void write(void* to) const {
    __builtin_memcpy(__builtin_assume_aligned(to, kAlignment), elements, sizeof(elements));
  }
};

// Values from `count` on are zero, and their memory is not touched.
template <int N>
ONEDNN_OPS_INLINE void load_run(const Matrix& matrix, int64_t offset, int64_t stride, int count,
                                float (&values)[N]) {
  with_float_type(matrix.type, [&](auto type) ONEDNN_OPS_INLINE_LAMBDA {
    using T = decltype(type);
    const T* from = static_cast<const T*>(matrix.data) + offset;
    if (count >= N && stride == 1 && Run<T, N>::fits(from)) {
      Run<T, N> run;
      run.read(from);
      ONEDNN_OPS_EACH_LANE
      for (int i = 0; i < N; ++i) values[i] = widen(run.elements[i]);
    } else {
      ONEDNN_OPS_EACH_LANE
      for (int i = 0; i < N; ++i) values[i] = i < count ? widen(from[i * stride]) : 0.f;
    }
  });
}

ONEDNN_OPS_INLINE float load_one(const Matrix& matrix, int64_t offset) {
  float value[1];
  load_run(matrix, offset, 1, 1, value);
  return value[0];
}

template <int N>
ONEDNN_OPS_INLINE void store_run(const Matrix& matrix, int64_t offset, int count,
                                 const float (&values)[N], int64_t stride = 1) {
  with_float_type(matrix.type, [&](auto type) ONEDNN_OPS_INLINE_LAMBDA {
    using T = decltype(type);
    T* to = static_cast<T*>(matrix.data) + offset;
    Run<T, N> run;
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) narrow(values[i], run.elements[i]);
    if (count >= N && stride == 1 && Run<T, N>::fits(to)) return run.write(to);
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i)
      if (i < count) to[i * stride] = run.elements[i];
  });
}

}  // namespace onednn_ops
