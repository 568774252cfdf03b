// The three ways in which a portable kernel reads its operands and accumulators them.
#pragma once
#include "common/scaling.hpp"

namespace onednn_ops::gpu::portable {

struct Floats {
  using Value = float;
  static constexpr bool kLowPrecision = false;

  template <int N>
  ONEDNN_OPS_INLINE static void load(const Matrix& matrix, const Scaling&, int64_t group,
                                     int64_t row, int64_t col, Along along, int count,
                                     float (&values)[N]) {
    load_vector(matrix, offset_of(matrix, group, row, col), stride_of(matrix, along), count,
                values);
  }
};

// Each vector must lie in one block of scales. Vectors across blocks would be several times the
// code.
template <class T>
struct Dequantized {
  using Value = T;
  static constexpr bool kLowPrecision = true;

  template <int N>
  ONEDNN_OPS_INLINE static void load(const Matrix& matrix, const Scaling& scaling, int64_t group,
                                     int64_t row, int64_t col, Along along, int count,
                                     T (&values)[N]) {
    dequantize_vector<true>(matrix, scaling, group, row, col, along, count, values);
  }
};

// Integer accumulators wrap, as the matrix hardware's do.
ONEDNN_OPS_INLINE void add_product(float& sum, float a, float b) { sum += a * b; }
ONEDNN_OPS_INLINE void add_product(int32_t& sum, int32_t a, int32_t b) {
  sum = uint32_t(sum) + uint32_t(a) * uint32_t(b);
}

}  // namespace onednn_ops::gpu::portable
