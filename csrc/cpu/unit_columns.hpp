// The transposed product on the matrix unit. Columns of b are copied or expanded to bfloat16 just
// before their products. A weight that has more bits than bfloat16 becomes a sum of two or three.
#pragma once
#include "cpu/transposed.hpp"
#include "cpu/unit_kernel.hpp"

namespace onednn_ops::cpu::unit_columns {

inline constexpr int kMostTerms = 3;
// In words. The extra line keeps the columns out of one cache set.
inline constexpr int kPitch = transposed::kDepth / 2 + kUnitSide, kTermsApart = kUnitBlock * kPitch;

struct Scratch : transposed::Scratch {
  alignas(kCacheLine) float b[kMostTerms * kTermsApart];
};

bool suits(const Product& p, const CpuTile& tile);
int multiply(const Product& p, const CpuTile& tile, Scratch& scratch, float* sums_data);

}  // namespace onednn_ops::cpu::unit_columns
