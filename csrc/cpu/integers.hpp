// Exact sums for any zero points. The fast kernels need each (element - zero point) within 255.
#pragma once
#include "cpu/sums.hpp"

namespace onednn_ops::cpu::integers {

// Whether the sums are integers, and a zero point of the tile lies outside its elements' range.
bool has_far_points(const Product& p, const CpuTile& tile);

void multiply(const Product& p, const CpuTile& tile, float* sums_data);

}  // namespace onednn_ops::cpu::integers
