#include "cpu/transposed.hpp"

namespace onednn_ops::cpu::transposed {

bool pack_a(const Block& a, bool neighbours, PackedA to) {
  Pairing pairing;
  for (int row = 0; row < a.rows; row += kLanes)
    for (int k = 0; k < a.cols; k += kStep) {
      Vec v[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        const BFloat16* const from = a.row<BFloat16>(lesser(row + i, a.rows - 1)) + k;
        __builtin_prefetch(from + 4 * kStep);
        v[i] = Vec(neighbours ? pairing.noted(Words(load_bits(from))) : pairing(from));
      }
      transpose(v);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(to.at(k / 2 + i, row), v[i]);
    }
  return pairing.exact();
}

void finish_columns(const Product& p, const CpuTile& tile, int col, int cols, Sums transposed) {
  alignas(kCacheLine) float values[kLanes * Sums::pitch_for(kRun)];
  const Sums sums{values, Sums::pitch_for(kRun)};
  for (int row = 0; row < tile.rows; row += kLanes) {
    for (int j = 0; j < cols; j += kLanes) {
      Vec v[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) v[i] = load(transposed.at(lesser(j + i, cols - 1), row));
      transpose(v);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(sums.at(i, j), v[i]);
    }
    finish(p, tile, row, col, lesser(kLanes, tile.rows - row), cols, sums);
  }
}

}  // namespace onednn_ops::cpu::transposed
