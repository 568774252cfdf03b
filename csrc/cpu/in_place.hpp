// The transposed product in vectors of bfloat16 pairs. Each pair of b is broadcast from where it
// lies. A quantized b is expanded a few columns at a time, in its own order.
#pragma once
#include "cpu/transposed.hpp"

namespace onednn_ops::cpu::in_place {

bool suits(const Product& p);
bool suits(const Product& p, const CpuTile& tile);
int multiply(const Product& p, const CpuTile& tile, transposed::Scratch& scratch, float* sums_data);

}  // namespace onednn_ops::cpu::in_place
