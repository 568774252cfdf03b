#include "cpu/in_place.hpp"

#include "cpu/pairs.hpp"

namespace onednn_ops::cpu::in_place {
namespace {

using Pairing = BFloat16Pairs::Pairing;

// Below this, most lanes would idle, and `streaming` is faster.
constexpr int kFewestRows = 7;
// Columns may all fall in one set of the L1 cache, which has 8 ways.
constexpr int kMicroCols = 8, kMicroVecs = 3;
constexpr int kStep = 2 * kLanes;

// Neighbouring columns of b, and the distance in bytes to those that are multiplied next.
struct Columns {
  const BFloat16* at[kMicroCols];
  int64_t ahead;
};

bool pack_a(const Block& a, PackedA to) {
  Pairing pairing;
  for (int row = 0; row < a.rows; row += kLanes)
    for (int k = 0; k < a.cols; k += kStep) {
      Vec v[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        // Past the last row it is read again, for sums that are never stored.
        const BFloat16* const from = a.row<BFloat16>(lesser(row + i, a.rows - 1)) + k;
        __builtin_prefetch(from + 4 * kStep);
        v[i] = Vec(pairing.noted(Words(load_bits(from))));
      }
      transpose(v);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(to.at(k / 2 + i, row), v[i]);
    }
  return pairing.exact();
}

// The first kernel to read some columns also checks them, and prefetches the next.
template <int Vecs>
[[gnu::noinline]] bool micro_kernel(const float* a, const Columns& columns, int depth, Sums sums,
                                    bool adds, bool first_to_read) {
  const Columns b = columns;
  Pairing pairing;
  Vec acc[kMicroCols][Vecs];
#pragma GCC unroll 24
  for (int i = 0; i < kMicroCols * Vecs; ++i) acc[i / Vecs][i % Vecs] = Vec{};

  for (int64_t k = 0; k < depth;) {
    if (first_to_read)
#pragma GCC unroll 8
      for (const BFloat16* column : b.at) {
        __builtin_prefetch(reinterpret_cast<const char*>(column + k) + b.ahead, 0, 2);
        pairing.noted(Words(load_bits(column + k)));
      }
#pragma GCC unroll 1
    for (const int64_t end = k + kStep; k < end; k += 2, a += kLanes) {
      Words rows[Vecs];
#pragma GCC unroll 4
      for (int i = 0; i < Vecs; ++i) rows[i] = Words(load(a + i * PackedA::kPanelFloats));
#pragma GCC unroll 8
      for (int j = 0; j < kMicroCols; ++j) {
        const Words pair = broadcast_bits(b.at[j] + k);
#pragma GCC unroll 4
        for (int i = 0; i < Vecs; ++i) acc[j][i] = add_bfloat16_pairs(acc[j][i], pair, rows[i]);
      }
    }
  }

#pragma GCC unroll 24
  for (int i = 0; i < kMicroCols * Vecs; ++i) {
    float* const sum = sums.at(i / Vecs, i % Vecs * kLanes);
    store(sum, (adds ? load(sum) : Vec{}) + acc[i / Vecs][i % Vecs]);
  }
  return pairing.exact();
}

bool add_columns(PackedA a, int vecs, const Columns& b, int depth, Sums sums, bool adds) {
  bool exact = true;
  for (int done = 0, left = ceil_div(vecs, kMicroVecs); left > 0; --left)
    with_constant<kMicroVecs>((vecs - done) / left, [&](auto count) {
      exact &= micro_kernel<count>(a.at(0, done * kLanes), b, depth,
                                   {sums.at(0, done * kLanes), sums.pitch}, adds, done == 0);
      done += count;
    });
  return exact;
}

// Stores up to kRun columns, each of which is a row of `transposed`.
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

}  // namespace

bool suits(const Product& p) {
  return bfloat16_pairs_pay() && !p.low_precision && p.a.type == kBFloat16 &&
         p.b.type == kBFloat16 && p.a.col_stride == 1 && p.b.row_stride == 1;
}

bool suits(const Product& p, const CpuTile& tile) {
  return suits(p) && tile.rows >= kFewestRows && tile.depth % kStep == 0;
}

int multiply(const Product& p, const CpuTile& tile, Scratch& scratch, float* sums_data) {
  const PackedA a{scratch.a};
  const int vecs = ceil_div(tile.rows, kLanes);
  for (int64_t k = 0; k < tile.depth; k += kDepth) {
    const int depth = lesser<int64_t>(kDepth, tile.depth - k);
    const bool first = k == 0, last = k + depth == tile.depth;
    if (!pack_a(Block(Part::of_a(p, tile, k, depth)), a)) return 0;
    const Block b = Block(Part::of_b(p, tile, k, depth)).transposed();

    for (int col = 0; col < tile.cols; col += kRun) {
      const int cols = lesser(kRun, tile.cols - col);
      // Sums that need not outlive these columns all go to one place, which stays in the cache.
      const Sums sums{sums_data + (first && last ? 0 : col * vecs * kLanes), vecs * kLanes};
      for (int j = 0; j < cols; j += kMicroCols) {
        Columns columns;
        for (int i = 0; i < kMicroCols; ++i)
          columns.at[i] = b.row<BFloat16>(lesser(col + j + i, tile.cols - 1));
        const bool wraps = !last && col + j + kMicroCols >= tile.cols;
        columns.ahead = 2 * (wraps ? kDepth - (col + j) * b.row_stride : kMicroCols * b.row_stride);
        if (!add_columns(a, vecs, columns, depth, {sums.at(j, 0), sums.pitch}, !first))
          return last ? col : 0;
      }
      if (last) finish_columns(p, tile, col, cols, sums);
    }
  }
  return tile.cols;
}

}  // namespace onednn_ops::cpu::in_place
