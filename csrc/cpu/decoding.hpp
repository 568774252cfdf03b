// The product for tiles of few rows by 8-bit or 4-bit columns that are dense along k. They are
// expanded in registers as they stream past, and only a is packed. k is a multiple of kStep, and
// b's blocks are those that `decoder_scales` accepts. Nothing needs to be aligned.
#pragma once
#include "cpu/streaming.hpp"

namespace onednn_ops::cpu::decoding {

// Up to here, decoding b again for every few rows costs less than packing it.
inline constexpr int kMostRows = 24;

struct Scratch : streaming::Scratch {
  alignas(kCacheLine) float lanes[streaming::PackedA::kPanelFloats];
};

bool suits(const Product& p, const CpuTile& tile);
void multiply(const Product& p, const CpuTile& tile, Scratch& scratch, float* sums_data);

}  // namespace onednn_ops::cpu::decoding
