#include "cpu/gemm/transposed.hpp"

namespace onednn_ops::cpu::transposed {

bool pack_a(const Block& a, bool neighbours, PackedA to) {
  Pairing pairing;
  for (int row = 0; row < a.rows; row += kLanes)
    for (int k = 0; k < a.cols; k += kStep) {
      Vec v[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        const BFloat16* const from = a.row<BFloat16>(min(row + i, a.rows - 1)) + k;
        __builtin_prefetch(from + 4 * kStep);
        v[i] = Vec(neighbours ? pairing.noted(Words(load_bits(from))) : pairing(from));
      }
      transpose(v);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(to.at(k / 2 + i, row), v[i]);
    }
  return pairing.exact();
}

void finish_columns(const Gemm& p, const CpuTile& tile, int col, int cols,
                    Accumulators transposed) {
  alignas(kCacheLine) float values[kLanes * Accumulators::pitch_for(kVector)];
  const Accumulators acc{values, Accumulators::pitch_for(kVector)};
  for (int row = 0; row < tile.rows; row += kLanes) {
    for (int j = 0; j < cols; j += kLanes) {
      Vec v[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) v[i] = load(transposed.at(min(j + i, cols - 1), row));
      transpose(v);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(acc.at(i, j), v[i]);
    }
    finish(p, tile, row, col, min(kLanes, tile.rows - row), cols, acc);
  }
}

}  // namespace onednn_ops::cpu::transposed
