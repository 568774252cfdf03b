// The quantized GEMV's kernel for 4-bit weights and one row of 16-bit floats. It multiplies the
// codes as bytes, which takes a third fewer instructions than making floats of them. Two
// rows are faster sharing those floats.
//
// a is not rounded. A lane's 16 elements are integers times one power of two, and each integer
// is three signed bytes, its digits. An element too small for those gets digits of its own, in an
// extra step. A lane's sum is exact in int32, so the zero point cancels nothing.
#pragma once
#include "cpu/gemm/gemv_batch.hpp"

namespace onednn_ops::cpu::gemv_quantized {

// Writes the row's digits to `to`. Returns how many leading elements they cover, which may be 0.
int prepare_digits(const Gemm& p, const Part& b, const float* row, PackedA to, Kernels& kernels);

}  // namespace onednn_ops::cpu::gemv_quantized
