// AMX GEMM for a and b that are both dense along k, computed as out^T = b^T a^T. Columns of b are
// copied or dequantized to bfloat16 just before use. A weight with more bits than bfloat16 is split
// into a sum of two or three. It takes bf16 tiles from 8 rows (10 or 12 for a split weight), k a
// multiple of 32, and the blocks that gemv_quantized.hpp takes.
#pragma once
#include "cpu/gemm/amx_microkernel.hpp"
#include "cpu/gemm/transposed.hpp"

namespace onednn_ops::cpu::amx_gemm_transposed {

inline constexpr int kMaxTerms = 3;
// In words. The extra line keeps the columns out of one cache set.
inline constexpr int kPitch = transposed::kBlockK / 2 + kAmxSide, kTermsApart = kAmxBlock * kPitch;

struct Scratch : transposed::Scratch {
  alignas(kCacheLine) float b[kMaxTerms * kTermsApart];
};

bool suits(const Gemm& p, const CpuTile& tile);
int multiply(const Gemm& p, const CpuTile& tile, Scratch& scratch, float* acc_data);

}  // namespace onednn_ops::cpu::amx_gemm_transposed
