// GEMM on AVX-512 BF16's dot products, for AMD processors, computed as out^T = b^T a^T so that
// pairs of weights are broadcast from memory without packing. A quantized b is dequantized 8
// columns at a time. It takes bf16 tiles from 7 rows, with a and b dense along k, a multiple of 32.
#pragma once
#include "cpu/gemm/transposed.hpp"

namespace onednn_ops::cpu::gemm_avx512_bf16 {

bool suits(const Gemm& p);
bool suits(const Gemm& p, const CpuTile& tile);
int multiply(const Gemm& p, const CpuTile& tile, transposed::Scratch& scratch, float* acc_data);

}  // namespace onednn_ops::cpu::gemm_avx512_bf16
