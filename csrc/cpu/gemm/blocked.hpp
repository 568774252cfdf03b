// The GEMM for tiles of many rows. Blocks of a and b are packed in the L2 cache, and
// a micro-kernel keeps kMicroRows x kMicroCols accumulators in registers. While it runs, it
// prefetches what will be packed or stored next, so the trips to memory are hidden behind the
// arithmetic. It takes any type, stride and alignment. amx_gemm.hpp has its other micro-kernel.
#pragma once
#include "cpu/gemm/accumulators.hpp"
#include "cpu/gemm/pack_pairs.hpp"

namespace onednn_ops::cpu::blocked {

inline constexpr int kMicroVecs = 2, kMicroCols = kMicroVecs * kLanes;
inline constexpr int kMicroRows = kRegisters == 32 ? 12 : 6;
// A panel of a stays in L1, and the packed blocks, the accumulators and the prefetched lines in L2.
inline constexpr int kBlockK = 256, kCols = 128;
static_assert(kCols % kVector == 0 && kCols % kMicroCols == 0);

using PackedA = Panels<kBlockK, kBlockK + 16, kTileRows>;
using PackedB = Panels<kMicroCols, kMicroCols, kBlockK>;

struct Scratch {
  alignas(kCacheLine) float a[PackedA::kPanelFloats];
  alignas(kCacheLine) float b[PackedB::kPanelFloats * (kCols / kMicroCols)];
  alignas(kCacheLine) float scales[2 * kBlockK / kMinSegment][kCols];
};

bool uses_amx(const Gemm& p, const CpuTile& tile);
void multiply(const Gemm& p, const CpuTile& tile, Scratch& scratch, float* acc_data);

}  // namespace onednn_ops::cpu::blocked
