#include "cpu/gemm/accumulators.hpp"

#include "common/low_precision.hpp"

namespace onednn_ops::cpu {
namespace {

constexpr int kLength = kVector / 2;  // of a low-precision vector
static_assert(kLength % kFormatCols == 0);

// The epilogue reaches nine matrices of many types. Inlined, that takes a minute to compile.
struct OutOfLine : LowPrecision {
  template <int N>
  [[gnu::noinline]] static void load(const Matrix& matrix, int64_t offset, int64_t stride,
                                     int count, float (&values)[N]) {
    if (matrix.type == kFloat32 && stride == 1 && count >= N)
      return load_vector(static_cast<const float*>(matrix.data) + offset, 1, N, values);
    LowPrecision::load(matrix, offset, stride, count, values);
  }
};

void finish_low_precision(const Gemm& p, const CpuTile& tile, int row, int col, int cols,
                          float* acc) {
  if (p.arithmetic == kInt32 && !p.exact)
    for (int j = 0; j < cols; ++j) acc[j] = bit_cast<int32_t>(acc[j]);
  for (int j = 0; j < cols; j += kLength)
    finish_vector<Along::kRow, OutOfLine>(p, tile, row, col + j, vector_at<kLength>(acc + j));
  if (p.out_format == kFormatNone) return;
  for (int j = 0; j < cols; j += kFormatCols) store_formatted(p, tile, row, col + j, acc + j);
}

// Most products of quantized weights have only their operands and scales in low precision.
bool ends_as_floats(const Gemm& p) {
  const auto floats = [](const Matrix& matrix) { return !matrix.data || is_float(matrix.type); };
  return p.arithmetic != kInt32 && floats(p.out) && floats(p.bias) && floats(p.residual) &&
         !p.out_scale.data && !p.out_zero_point.data;
}

// Each scale is widened once for all the rows that share it.
void scale_accumulators(const Matrix& scale, const CpuTile& tile, int row, int col, int rows,
                        int cols, Accumulators acc) {
  for (int j = 0; j < cols; j += kLength) {
    float factors[kLength];
    for (int i = 0; i < rows; ++i) {
      const int64_t offset = offset_of(scale, tile.group, tile.row + row + i, tile.col + col + j);
      if (i == 0 || scale.row_stride)
        OutOfLine::load(scale, offset, scale.col_stride, cols - j, factors);
      for (int lane = 0; lane < kLength; ++lane) acc.at(i, j)[lane] *= factors[lane];
    }
  }
}

}  // namespace

void finish(const Gemm& p, const CpuTile& tile, int row, int col, int rows, int cols,
            Accumulators acc) {
  if (p.low_precision && !ends_as_floats(p)) {
    for (int i = 0; i < rows; ++i) finish_low_precision(p, tile, row + i, col, cols, acc.at(i, 0));
    return;
  }
  for (const Matrix& scale : p.sum_scales)
    if (scale.data && !tile.padding) scale_accumulators(scale, tile, row, col, rows, cols, acc);
  for (int i = 0; i < rows; ++i)
    for_each_vector(cols, [&](int j, auto length) ONEDNN_OPS_INLINE_LAMBDA {
      finish_vector(p, tile, row + i, col + j, vector_at<length>(acc.at(i, j)));
    });
}

}  // namespace onednn_ops::cpu
