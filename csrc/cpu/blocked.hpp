// The product for tiles of many rows. Blocks of a and b are packed in the L2 cache, and
// a micro-kernel keeps kMicroRows x kMicroCols sums in registers. While it runs, it prefetches what
// will be packed or stored next, so the trips to memory are hidden behind the arithmetic.
// It takes any type, stride and alignment. unit_blocks.hpp has its other micro-kernel.
#pragma once
#include "cpu/pack_pairs.hpp"
#include "cpu/sums.hpp"

namespace onednn_ops::cpu::blocked {

inline constexpr int kMicroVecs = 2, kMicroCols = kMicroVecs * kLanes;
inline constexpr int kMicroRows = kRegisters == 32 ? 12 : 6;
// A panel of a stays in L1, and the packed blocks, the sums and the prefetched lines in L2.
inline constexpr int kDepth = 256, kCols = 128;
static_assert(kCols % kRun == 0 && kCols % kMicroCols == 0);

using PackedA = Panels<kDepth, kDepth + 16, kTileRows>;
using PackedB = Panels<kMicroCols, kMicroCols, kDepth>;

struct Scratch {
  alignas(kCacheLine) float a[PackedA::kPanelFloats];
  alignas(kCacheLine) float b[PackedB::kPanelFloats * (kCols / kMicroCols)];
  alignas(kCacheLine) float scales[2 * kDepth / kLeastSegment][kCols];
};

bool uses_matrix_unit(const Product& p, const CpuTile& tile);
void multiply(const Product& p, const CpuTile& tile, Scratch& scratch, float* sums_data);

}  // namespace onednn_ops::cpu::blocked
