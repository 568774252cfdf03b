#include "cpu/gemm/gemm_avx512_bf16.hpp"

namespace onednn_ops::cpu::gemm_avx512_bf16 {
namespace {

using namespace transposed;

// Below this, most lanes would idle, and `gemv` is faster.
constexpr int kMinRows = 7;
// Columns may all fall in one set of the L1 cache, which has 8 ways.
constexpr int kMicroCols = 8, kMicroVecs = 3;

// Neighbouring columns of b. Each `segment` of k has a scale for its accumulators.
struct Columns {
  const BFloat16* at[kMicroCols];
  const float* scales[kMicroCols];
  int k_size, segment;
  bool unchecked;
  // The columns to prefetch, as memory holds them.
  const char* next;
  int64_t next_apart, bits;
};

// Finds the columns of a block of b. Quantized ones it dequantizes, into the L1 cache.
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
      // Past the last column it is read again, for accumulators that are never stored.
      const int j = min(i, part.rows - 1);
      to.at[i] = plain_ ? block.row<BFloat16>(j) : reinterpret_cast<BFloat16*>(pairs_[j]);
      to.scales[i] = scales.of_row(j);
    }
    to.k_size = part.cols, to.segment = min<int64_t>(block_width(waiting_), kBlockK);
    to.unchecked = plain_;
    // Dequantizing prefetches the next columns itself, but not under any arithmetic.
    const int ahead = col + (plain_ ? 1 : 2) * kMicroCols;
    const bool wraps = !last_ && ahead >= b_.rows;
    to.bits = bits_of(block.type), to.next_apart = block.row_stride * to.bits / 8;
    to.next = block.data + (ahead - col - (wraps ? b_.rows : 0)) * to.next_apart +
              (wraps ? kBlockK * to.bits / 8 : 0);
    return plain_ || dequantize(part);
  }

 private:
  bool dequantize(const Part& part) {
    bool exact = true;
    for_each_dequantized(part, kMicroCols, [&](const Block& block, int, int k) {
      exact &= pair_up<Pairing, float>(block, true, Pairs{pairs_[0] + k / 2});
    });
    return exact;
  }

  using Pairs = Panels<kBlockK / 2, kBlockK / 2 + kLanes, kStep>;
  alignas(kCacheLine) float pairs_[kMicroCols][Pairs::kPitch];
  float scales_[kMicroCols * kBlockK / kMinSegment];
  Part b_;
  Blocks waiting_ = {};
  const bool last_, plain_;
};

// The first kernel to read some columns also checks them, and prefetches later ones.
template <int Vecs>
[[gnu::noinline]] bool micro_kernel(const float* a, const Columns& columns, Accumulators acc,
                                    bool adds, bool first_to_read) {
  const Columns b = columns;
  Pairing pairing;
  for (int64_t k = 0, segment = 0; k < b.k_size; ++segment, adds = true) {
    Vec partial[kMicroCols][Vecs];
#pragma GCC unroll 24
    for (int i = 0; i < kMicroCols * Vecs; ++i) partial[i / Vecs][i % Vecs] = Vec{};

    for (const int64_t segment_end = min<int64_t>(k + b.segment, b.k_size); k < segment_end;) {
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
          for (int i = 0; i < Vecs; ++i)
            partial[j][i] = add_bfloat16_pairs(partial[j][i], pair, rows[i]);
        }
      }
    }

#pragma GCC unroll 24
    for (int i = 0; i < kMicroCols * Vecs; ++i) {
      const int j = i / Vecs;
      float* const sum = acc.at(j, i % Vecs * kLanes);
      store(sum, (adds ? load(sum) : Vec{}) + partial[j][i % Vecs] * b.scales[j][segment]);
    }
  }
  return pairing.exact();
}

bool add_columns(PackedA a, int vecs, const Columns& b, Accumulators acc, bool adds) {
  bool exact = true;
  for (int done = 0, left = ceil_div(vecs, kMicroVecs); left > 0; --left)
    with_constant<kMicroVecs>((vecs - done) / left, [&](auto count) {
      exact &= micro_kernel<count>(a.at(0, done * kLanes), b, {acc.at(0, done * kLanes), acc.pitch},
                                   adds, done == 0);
      done += count;
    });
  return exact;
}

class Kernel {
 public:
  static constexpr int kCols = kMicroCols;

  static bool pairs_neighbours(const Part& b) { return b.is_plain(); }

  Kernel(const Gemm& p, const CpuTile& tile, const Part& b, bool last, Scratch&)
      : reader_(b, PairsFor(p, tile).scales_wait, last) {}

  bool add(PackedA a, int vecs, int col, Accumulators acc, bool adds) {
    Columns columns;
    return reader_.read(col, columns) && add_columns(a, vecs, columns, acc, adds);
  }

 private:
  ColumnReader reader_;
};

}  // namespace

bool suits(const Gemm& p) { return bfloat16_pairs_pay() && transposed::suits(p); }

bool suits(const Gemm& p, const CpuTile& tile) {
  return gemm_avx512_bf16::suits(p) && tile.rows >= kMinRows && tile.k_size % kStep == 0 &&
         PairsFor(p, tile).suit;
}

int multiply(const Gemm& p, const CpuTile& tile, Scratch& scratch, float* acc_data) {
  return transposed::multiply<Kernel>(p, tile, scratch, acc_data);
}

}  // namespace onednn_ops::cpu::gemm_avx512_bf16
