// Moves a vector of up to N elements between a matrix of any float type and float32 values.
#pragma once
#include <type_traits>

#include "common/small_formats.hpp"

namespace onednn_ops {

ONEDNN_OPS_INLINE int64_t offset_of(const Matrix& matrix, int64_t group, int64_t row, int64_t col) {
  return group * matrix.group_stride + row * matrix.row_stride + col * matrix.col_stride;
}

// Whether a vector lies along a row or a column.
enum class Along { kRow, kColumn };

ONEDNN_OPS_INLINE int64_t stride_of(const Matrix& matrix, Along along) {
  return along == Along::kRow ? matrix.col_stride : matrix.row_stride;
}

ONEDNN_OPS_INLINE char* address_of(const Matrix& matrix, int64_t offset) {
  return static_cast<char*>(matrix.data) + offset * float_bytes(matrix.type);
}

// Only NVIDIA's GPUs have been measured to gain.
ONEDNN_OPS_INLINE void prefetch_line(const void* address) {
#ifdef __NVPTX__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

ONEDNN_OPS_INLINE void prefetch_vector(const Matrix& matrix, int64_t row, int64_t col) {
  prefetch_line(address_of(matrix, offset_of(matrix, 0, row, col)));
}

// N elements as one access. A GPU needs that access to be aligned.
template <class T, int N>
struct Vector {
#ifdef __SYCL_DEVICE_ONLY__
  static constexpr int kAlignment = min<int>(sizeof(T) * N, 16);
  // A plain copy would be cut into narrower accesses.
  using Word = std::conditional_t<kAlignment % 4 == 0, uint32_t, unsigned char>;
  using Chunk __attribute__((ext_vector_type(kAlignment / sizeof(Word)), may_alias)) = Word;
#else
  static constexpr int kAlignment = 1;
  struct __attribute__((may_alias)) Chunk {
    char bytes[sizeof(T) * N];
  };
#endif
  static constexpr int kChunks = sizeof(T) * N / sizeof(Chunk);
  T elements[N];

  ONEDNN_OPS_INLINE static bool fits(const void* address) {
    return reinterpret_cast<std::uintptr_t>(address) % kAlignment == 0;
  }
  ONEDNN_OPS_INLINE void read(const void* from) {
    Chunk chunks[kChunks];
#pragma GCC unroll 16
    for (int i = 0; i < kChunks; ++i) chunks[i] = static_cast<const Chunk*>(from)[i];
    __builtin_memcpy(elements, chunks, sizeof(elements));
  }
  ONEDNN_OPS_INLINE void write(void* to) const {
    Chunk chunks[kChunks];
    __builtin_memcpy(chunks, elements, sizeof(elements));
#pragma GCC unroll 16
    for (int i = 0; i < kChunks; ++i) static_cast<Chunk*>(to)[i] = chunks[i];
  }
  // The first `count`, to any place.
  ONEDNN_OPS_INLINE void write(T* to, int count, int64_t stride) const {
    if (count >= N && stride == 1 && fits(to)) return write(to);
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i)
      if (i < count) to[i * stride] = elements[i];
  }

  ONEDNN_OPS_INLINE void widen_to(float (&values)[N]) const {
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) values[i] = widen(elements[i]);
  }
  ONEDNN_OPS_INLINE void narrow_from(const float (&values)[N]) {
#ifdef __NVPTX__
    if constexpr (sizeof(T) == 2 && std::is_class_v<T> && N % 2 == 0) {
      uint32_t pairs[N / 2];
#pragma unroll
      for (int i = 0; i < N / 2; ++i) pairs[i] = narrow_pair(values[2 * i], values[2 * i + 1], T{});
      return void(__builtin_memcpy(elements, pairs, sizeof(pairs)));
    }
#endif
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) narrow(values[i], elements[i]);
  }
};

// Values from `count` on are zero, and their memory is not touched.
template <class T, int N>
ONEDNN_OPS_INLINE void load_vector(const T* from, int64_t stride, int count, float (&values)[N]) {
  if (count >= N && stride == 1 && Vector<T, N>::fits(from)) {
    Vector<T, N> vector;
    vector.read(from);
    vector.widen_to(values);
  } else {
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) values[i] = i < count ? widen(from[i * stride]) : 0.f;
  }
}

template <int N>
ONEDNN_OPS_INLINE void load_vector(const Matrix& matrix, int64_t offset, int64_t stride, int count,
                                   float (&values)[N]) {
  with_float_type(matrix.type, [&](auto type) ONEDNN_OPS_INLINE_LAMBDA {
    load_vector(static_cast<const decltype(type)*>(matrix.data) + offset, stride, count, values);
  });
}

ONEDNN_OPS_INLINE float load_one(const Matrix& matrix, int64_t offset) {
  float value[1];
  load_vector(matrix, offset, 1, 1, value);
  return value[0];
}

template <int N>
ONEDNN_OPS_INLINE void store_vector(const Matrix& matrix, int64_t offset, int count,
                                    const float (&values)[N], int64_t stride = 1) {
  with_float_type(matrix.type, [&](auto type) ONEDNN_OPS_INLINE_LAMBDA {
    Vector<decltype(type), N> vector;
    vector.narrow_from(values);
    vector.write(static_cast<decltype(type)*>(matrix.data) + offset, count, stride);
  });
}

// Two accessors for element-wise kernels. This one takes any type, stride and alignment.
struct AnyVectors {
  template <int N>
  ONEDNN_OPS_INLINE static void load(const Matrix& matrix, int64_t row, int64_t col, int count,
                                     float (&values)[N]) {
    load_vector(matrix, offset_of(matrix, 0, row, col), matrix.col_stride, count, values);
  }
  template <int N>
  ONEDNN_OPS_INLINE static void store(const Matrix& matrix, int64_t row, int64_t col, int count,
                                      const float (&values)[N]) {
    store_vector(matrix, offset_of(matrix, 0, row, col), count, values);
  }
};

// For aligned rows of whole vectors of T. With no branch between its loads, a GPU waits for them
// once.
template <class T>
struct WholeVectors {
  template <int N>
  ONEDNN_OPS_INLINE static void load(const Matrix& matrix, int64_t row, int64_t col, int,
                                     float (&values)[N]) {
    Vector<T, N> vector;
    vector.read(static_cast<const T*>(matrix.data) + row * matrix.row_stride + col);
    vector.widen_to(values);
  }
  template <int N>
  ONEDNN_OPS_INLINE static void store(const Matrix& matrix, int64_t row, int64_t col, int,
                                      const float (&values)[N]) {
    Vector<T, N> vector;
    vector.narrow_from(values);
    vector.write(static_cast<T*>(matrix.data) + row * matrix.row_stride + col);
  }
};

}  // namespace onednn_ops
