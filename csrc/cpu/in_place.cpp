#include "cpu/in_place.hpp"

namespace onednn_ops::cpu::in_place {
namespace {

using namespace transposed;

// Below this, most lanes would idle, and `streaming` is faster.
constexpr int kFewestRows = 7;
// Columns may all fall in one set of the L1 cache, which has 8 ways.
constexpr int kMicroCols = 8, kMicroVecs = 3;

// Neighbouring columns of b. Each `segment` of k has a scale for its sums.
struct Columns {
  const BFloat16* at[kMicroCols];
  const float* scales[kMicroCols];
  int depth, segment;
  bool unchecked;
  // The columns to prefetch, as memory holds them.
  const char* next;
  int64_t next_apart, bits;
};

// Finds the columns of a block of b. Quantized ones it expands, into the L1 cache.
class ColumnReader {
 public:
  ColumnReader(const Part& b, bool scales_wait, bool last)
      : b_(b.transposed()), last_(last), plain_(b.is_plain()) {
    if (scales_wait) std::swap(waiting_, b_.scaling.scale);
  }

  // False if pairs would not be exact.
  bool read(int col, Columns& to) {
    const Part part = b_.piece(col, 0, kMicroCols, b_.cols);
    const BlockValues scales(waiting_, part, 1, scales_);
    const Block block(part);
    for (int i = 0; i < kMicroCols; ++i) {
      // Past the last column it is read again, for sums that are never stored.
      const int j = lesser(i, part.rows - 1);
      to.at[i] = plain_ ? block.row<BFloat16>(j) : reinterpret_cast<BFloat16*>(pairs_[j]);
      to.scales[i] = scales.of_row(j);
    }
    to.depth = part.cols, to.segment = lesser<int64_t>(block_width(waiting_), kDepth);
    to.unchecked = plain_;
    // Expanding prefetches the next columns itself, but not under any arithmetic.
    const int ahead = col + (plain_ ? 1 : 2) * kMicroCols;
    const bool wraps = !last_ && ahead >= b_.rows;
    to.bits = bits_of(block.type), to.next_apart = block.row_stride * to.bits / 8;
    to.next = block.data + (ahead - col - (wraps ? b_.rows : 0)) * to.next_apart +
              (wraps ? kDepth * to.bits / 8 : 0);
    return plain_ || expand(part);
  }

 private:
  bool expand(const Part& part) {
    bool exact = true;
    for_each_expanded(part, kMicroCols, [&](const Block& block, int, int k) {
      exact &= pair_up<Pairing, float>(block, true, Pairs{pairs_[0] + k / 2});
    });
    return exact;
  }

  using Pairs = Panels<kDepth / 2, kDepth / 2 + kLanes, kStep>;
  alignas(kCacheLine) float pairs_[kMicroCols][Pairs::kPitch];
  float scales_[kMicroCols * kDepth / kLeastSegment];
  Part b_;
  Blocks waiting_ = {};
  const bool last_, plain_;
};

// The first kernel to read some columns also checks them, and prefetches later ones.
template <int Vecs>
[[gnu::noinline]] bool micro_kernel(const float* a, const Columns& columns, Sums sums, bool adds,
                                    bool first_to_read) {
  const Columns b = columns;
  Pairing pairing;
  for (int64_t k = 0, segment = 0; k < b.depth; ++segment, adds = true) {
    Vec acc[kMicroCols][Vecs];
#pragma GCC unroll 24
    for (int i = 0; i < kMicroCols * Vecs; ++i) acc[i / Vecs][i % Vecs] = Vec{};

    for (const int64_t segment_end = lesser<int64_t>(k + b.segment, b.depth); k < segment_end;) {
      if (first_to_read)
#pragma GCC unroll 8
        for (int j = 0; j < kMicroCols; ++j) {
          __builtin_prefetch(b.next + j * b.next_apart + (k * b.bits >> 3), 0, 2);
          if (b.unchecked) pairing.noted(Words(load_bits(b.at[j] + k)));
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
      const int j = i / Vecs;
      float* const sum = sums.at(j, i % Vecs * kLanes);
      store(sum, (adds ? load(sum) : Vec{}) + acc[j][i % Vecs] * b.scales[j][segment]);
    }
  }
  return pairing.exact();
}

bool add_columns(PackedA a, int vecs, const Columns& b, Sums sums, bool adds) {
  bool exact = true;
  for (int done = 0, left = ceil_div(vecs, kMicroVecs); left > 0; --left)
    with_constant<kMicroVecs>((vecs - done) / left, [&](auto count) {
      exact &= micro_kernel<count>(a.at(0, done * kLanes), b,
                                   {sums.at(0, done * kLanes), sums.pitch}, adds, done == 0);
      done += count;
    });
  return exact;
}

class Kernel {
 public:
  static constexpr int kCols = kMicroCols;

  static bool pairs_neighbours(const Part& b) { return b.is_plain(); }

  Kernel(const Product& p, const CpuTile& tile, const Part& b, bool last, Scratch&)
      : reader_(b, PairsFor(p, tile).scales_wait, last) {}

  bool add(PackedA a, int vecs, int col, Sums sums, bool adds) {
    Columns columns;
    return reader_.read(col, columns) && add_columns(a, vecs, columns, sums, adds);
  }

 private:
  ColumnReader reader_;
};

}  // namespace

bool suits(const Product& p) { return bfloat16_pairs_pay() && transposed::suits(p); }

bool suits(const Product& p, const CpuTile& tile) {
  return in_place::suits(p) && tile.rows >= kFewestRows && tile.depth % kStep == 0 &&
         PairsFor(p, tile).suit;
}

int multiply(const Product& p, const CpuTile& tile, Scratch& scratch, float* sums_data) {
  return transposed::multiply<Kernel>(p, tile, scratch, sums_data);
}

}  // namespace onednn_ops::cpu::in_place
