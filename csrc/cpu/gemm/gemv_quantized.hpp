// GEMV for tiles of up to 24 rows, by 8-bit or 4-bit weights that are dense along k. Weights are
// dequantized in registers as they stream from memory, and only a is packed. k is a multiple of
// kStep, and a block's length is a power of two from 32, or 16 for e2m1. Nothing needs to be
// aligned.
#pragma once
#include "cpu/gemm/gemv.hpp"

namespace onednn_ops::cpu::gemv_quantized {

// Up to this many rows, dequantizing b again for each few rows costs less than packing it.
inline constexpr int kMaxRows = 24;

struct Scratch : gemv::Scratch {
  alignas(kCacheLine) float lanes[gemv::PackedA::kPanelFloats];
};

bool suits(const Gemm& p, const CpuTile& tile);
void multiply(const Gemm& p, const CpuTile& tile, Scratch& scratch, float* acc_data);

}  // namespace onednn_ops::cpu::gemv_quantized
