// The product in pairs of bfloat16, for operands that are both dense along k. It works out the
// transposed product: only a is packed, and each pair of b is broadcast from where it lies. A
// quantized b is expanded a few columns at a time, in its own order. a is bfloat16, k is a
// multiple of 2 * kLanes, and nothing needs to be aligned.
#pragma once
#include "cpu/pack_pairs.hpp"
#include "cpu/sums.hpp"

namespace onednn_ops::cpu::in_place {

// This much of k keeps the packed rows of a in L2.
inline constexpr int kDepth = 1024;
// Each panel has a vector of rows for every pair of k.
using PackedA = Panels<kLanes, kLanes, kDepth / 2>;

struct Scratch {
  alignas(kCacheLine) float a[PackedA::kPanelFloats * (kTileRows / kLanes)];
};

bool suits(const Product& p);
bool suits(const Product& p, const CpuTile& tile);

// Returns how many of the tile's columns it has stored. It stops where pairs would not be exact.
int multiply(const Product& p, const CpuTile& tile, Scratch& scratch, float* sums_data);

}  // namespace onednn_ops::cpu::in_place
