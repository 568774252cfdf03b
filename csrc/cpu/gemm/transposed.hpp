// The GEMM in pairs of bfloat16, for operands that are both dense along k. It works out the
// transposed GEMM, so that only a has to be transposed, and b keeps its order. a is bfloat16, k
// is a multiple of kStep, and nothing needs to be aligned.
#pragma once
#include "cpu/dequantize/dequantizers.hpp"
#include "cpu/gemm/accumulators.hpp"
#include "cpu/gemm/pack_pairs.hpp"

namespace onednn_ops::cpu::transposed {

using Pairing = BFloat16Pairs::Pairing;

// This much of k keeps the packed rows of a in L2.
inline constexpr int kBlockK = 1024;
// Each panel has a vector of rows for every pair of k.
using PackedA = Panels<kLanes, kLanes, kBlockK / 2>;

struct Scratch {
  alignas(kCacheLine) float a[PackedA::kPanelFloats * (kTileRows / kLanes)];
};

inline bool suits(const Gemm& p) {
  const bool readable =
      bits_of(p.b.type) <= 8 || (p.b.type == kBFloat16 && !is_scaled(p.b_scaling));
  return p.a.type == kBFloat16 && !is_scaled(p.a_scaling) && readable && p.a.col_stride == 1 &&
         p.b.row_stride == 1;
}

// Pairs each k with its neighbour, or else with k + kLanes.
bool pack_a(const Block& a, bool neighbours, PackedA to);

// Stores up to kVector columns, each of which is a row of `transposed`.
void finish_columns(const Gemm& p, const CpuTile& tile, int col, int cols, Accumulators transposed);

// Returns how many of the tile's columns it has stored. It stops early where bfloat16 pairs would
// not be exact, which a Kernel reports by returning false from `add`.
template <class Kernel, class ItsScratch>
int multiply(const Gemm& p, const CpuTile& tile, ItsScratch& scratch, float* acc_data) {
  const PackedA a{scratch.a};
  const int vecs = ceil_div(tile.rows, kLanes);
  for (int64_t k = 0; k < tile.k_size; k += kBlockK) {
    const int k_size = min<int64_t>(kBlockK, tile.k_size - k);
    const bool first = k == 0, last = k + k_size == tile.k_size;
    const Part b = Part::of_b(p, tile, k, k_size);
    if (!pack_a(Block(Part::of_a(p, tile, k, k_size)), Kernel::pairs_neighbours(b), a)) return 0;
    Kernel kernel(p, tile, b, last, scratch);

    for (int col = 0; col < tile.cols; col += kVector) {
      const int cols = min(kVector, tile.cols - col);
      // Accumulators that need not outlive these columns all go to one place, which stays in the
      // cache.
      const Accumulators acc{acc_data + (first && last ? 0 : col * vecs * kLanes), vecs * kLanes};
      for (int j = 0; j < cols; j += Kernel::kCols)
        if (!kernel.add(a, vecs, col + j, {acc.at(j, 0), acc.pitch}, !first)) return last ? col : 0;
      if (last) finish_columns(p, tile, col, cols, acc);
    }
  }
  return tile.cols;
}

}  // namespace onednn_ops::cpu::transposed
