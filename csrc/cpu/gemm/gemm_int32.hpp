// Exact accumulators for any zero points. The fast kernels need each (element - zero point) within
// 255.
#pragma once
#include "cpu/gemm/accumulators.hpp"

namespace onednn_ops::cpu::gemm_int32 {

// Whether the accumulators are integers, and a zero point of the tile lies outside its elements'
// range.
bool has_far_points(const Gemm& p, const CpuTile& tile);

void multiply(const Gemm& p, const CpuTile& tile, float* acc_data);

}  // namespace onednn_ops::cpu::gemm_int32
