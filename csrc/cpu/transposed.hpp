// The product in pairs of bfloat16, for operands that are both dense along k. It works out the
// transposed product, so that only a has to be transposed, and b keeps its order. a is bfloat16, k
// is a multiple of kStep, and nothing needs to be aligned.
#pragma once
#include "cpu/decoders.hpp"
#include "cpu/pack_pairs.hpp"
#include "cpu/sums.hpp"

namespace onednn_ops::cpu::transposed {

using Pairing = BFloat16Pairs::Pairing;

// This much of k keeps the packed rows of a in L2.
inline constexpr int kDepth = 1024;
// Each panel has a vector of rows for every pair of k.
using PackedA = Panels<kLanes, kLanes, kDepth / 2>;

struct Scratch {
  alignas(kCacheLine) float a[PackedA::kPanelFloats * (kTileRows / kLanes)];
};

inline bool suits(const Product& p) {
  const bool readable =
      bits_of(p.b.type) <= 8 || (p.b.type == kBFloat16 && !is_scaled(p.b_scaling));
  return p.a.type == kBFloat16 && !is_scaled(p.a_scaling) && readable && p.a.col_stride == 1 &&
         p.b.row_stride == 1;
}

// Pairs each k with its neighbour, or else with k + kLanes.
bool pack_a(const Block& a, bool neighbours, PackedA to);

// Stores up to kRun columns, each of which is a row of `transposed`.
void finish_columns(const Product& p, const CpuTile& tile, int col, int cols, Sums transposed);

// Returns how many of the tile's columns it has stored. It stops where pairs would not be exact,
// which a Kernel tells by returning false from `add`, for kCols columns of a block of b.
template <class Kernel, class ItsScratch>
int multiply(const Product& p, const CpuTile& tile, ItsScratch& scratch, float* sums_data) {
  const PackedA a{scratch.a};
  const int vecs = ceil_div(tile.rows, kLanes);
  for (int64_t k = 0; k < tile.depth; k += kDepth) {
    const int depth = lesser<int64_t>(kDepth, tile.depth - k);
    const bool first = k == 0, last = k + depth == tile.depth;
    const Part b = Part::of_b(p, tile, k, depth);
    if (!pack_a(Block(Part::of_a(p, tile, k, depth)), Kernel::pairs_neighbours(b), a)) return 0;
    Kernel kernel(p, tile, b, last, scratch);

    for (int col = 0; col < tile.cols; col += kRun) {
      const int cols = lesser(kRun, tile.cols - col);
      // Sums that need not outlive these columns all go to one place, which stays in the cache.
      const Sums sums{sums_data + (first && last ? 0 : col * vecs * kLanes), vecs * kLanes};
      for (int j = 0; j < cols; j += Kernel::kCols)
        if (!kernel.add(a, vecs, col + j, {sums.at(j, 0), sums.pitch}, !first))
          return last ? col : 0;
      if (last) finish_columns(p, tile, col, cols, sums);
    }
  }
  return tile.cols;
}

}  // namespace onednn_ops::cpu::transposed
