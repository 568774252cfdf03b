// The product for tiles of many rows. Blocks of a and b are packed to float32 in the L2 cache, and
// a micro-kernel keeps kMicroRows x kMicroCols sums in registers. While it runs, it prefetches what
// will be packed or stored next, so the trips to memory are hidden behind the arithmetic.
#pragma once
#include "cpu/pack.hpp"
#include "cpu/sums.hpp"

namespace onednn_ops::cpu::blocked {

inline constexpr int kMicroVecs = 2, kMicroCols = kMicroVecs * kLanes;
inline constexpr int kMicroRows = kRegisters == 32 ? 12 : 6;
// A panel of a stays in L1, and the packed blocks, the sums and the prefetched lines in L2.
inline constexpr int kDepth = 256, kCols = 128, kMostRows = 192;
static_assert(kCols % kRun == 0 && kCols % kMicroCols == 0);

using PackedA = Panels<kDepth, kDepth + 16, kMostRows>;
using PackedB = Panels<kMicroCols, kMicroCols, kDepth>;

struct Scratch {
  alignas(kCacheLine) float a[PackedA::kPanelFloats];
  alignas(kCacheLine) float b[PackedB::kPanelFloats * (kCols / kMicroCols)];
};

// Walks the cache lines of a block, dense dimension first.
class Prefetcher {
 public:
  Prefetcher() = default;
  explicit Prefetcher(const Block& block) : at_(block.data) {
    const bool dense_rows = block.col_stride == 1;
    if (block.picked || (!dense_rows && block.row_stride != 1)) return;
    const int bytes = float_bytes(block.type);
    left_in_run_ = run_ = ceil_div((dense_rows ? block.cols : block.rows) * bytes, kCacheLine);
    gap_ = (dense_rows ? block.row_stride : block.col_stride) * bytes - run_ * kCacheLine;
    left_ = run_ * (dense_rows ? block.rows : block.cols);
  }

  int left() const { return left_; }

  ONEDNN_OPS_INLINE void advance(int lines) {
    for (lines = lesser(lines, left_), left_ -= lines; lines > 0; --lines) {
      __builtin_prefetch(at_, 0, 2);
      at_ += kCacheLine;
      if (--left_in_run_ == 0) at_ += gap_, left_in_run_ = run_;
    }
  }

 private:
  const char* at_ = nullptr;
  int64_t gap_ = 0;
  int run_ = 0, left_in_run_ = 0, left_ = 0;
};

// The blocks that are touched next, and how many of their lines to fetch every kStride of k.
struct Lookahead {
  static constexpr int kStride = 8, kFastest = 8;
  Prefetcher queue[3];
  int count = 0, done = 0, lines = 0, rate = 0;

  void add(const Block& block) { lines += (queue[count++] = Prefetcher(block)).left(); }
  void spread_over(int strides) { rate = lesser(ceil_div(lines, strides), kFastest); }
  Prefetcher& current() {
    if (queue[done].left() == 0 && done + 1 < count) ++done;
    return queue[done];
  }
};

template <int Rows>
[[gnu::noinline]] void micro_kernel(const float* a, const float* b, int depth, Sums sums,
                                    bool first, Lookahead& ahead) {
  Vec acc[Rows][kMicroVecs];
#pragma GCC unroll 16
  for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 4
    for (int j = 0; j < kMicroVecs; ++j) acc[i][j] = Vec{};

  const auto step = [&](int k) ONEDNN_OPS_INLINE_LAMBDA {
    Vec weights[kMicroVecs];
#pragma GCC unroll 4
    for (int j = 0; j < kMicroVecs; ++j) weights[j] = load(b + k * kMicroCols + j * kLanes);
#pragma GCC unroll 16
    for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 4
      for (int j = 0; j < kMicroVecs; ++j) acc[i][j] += a[i * PackedA::kPitch + k] * weights[j];
  };

  Prefetcher prefetcher = ahead.current();
  const int rate = ahead.rate;
  for (; depth >= Lookahead::kStride; depth -= Lookahead::kStride) {
    prefetcher.advance(rate);
#pragma GCC unroll 8
    for (int k = 0; k < Lookahead::kStride; ++k) step(k);
    a += Lookahead::kStride;
    b += Lookahead::kStride * kMicroCols;
  }
#pragma GCC unroll 1
  for (int k = 0; k < depth; ++k) step(k);
  ahead.queue[ahead.done] = prefetcher;

#pragma GCC unroll 16
  for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 4
    for (int j = 0; j < kMicroVecs; ++j) {
      float* sum = sums.at(i, j * kLanes);
      store(sum, first ? acc[i][j] : acc[i][j] + load(sum));
    }
}

inline void multiply(const Product& p, const CpuTile& tile, Scratch& scratch, float* sums_data) {
  const PackedA a{scratch.a};
  const PackedB b{scratch.b};
  const auto depth_at = [&](int64_t k) { return int(lesser<int64_t>(kDepth, tile.depth - k)); };
  const auto cols_at = [&](int col) { return lesser(kCols, tile.cols - col); };
  const auto a_block = [&](int64_t k) {
    return Block::of_a(p, tile.group, tile.row, tile.k + k, tile.rows, depth_at(k));
  };
  const auto b_block = [&](int64_t k, int col) {
    return Block(p.b, tile.group, tile.k + k, tile.col + col, depth_at(k), cols_at(col));
  };
  // Equal shares, because a micro-kernel of one or two rows waits on its own results.
  const int row_panels = ceil_div(tile.rows, kMicroRows);
  const int pitch = Sums::pitch_for(kCols);

  for (int64_t k = 0; k < tile.depth; k += kDepth) {
    const int depth = depth_at(k);
    const bool first = k == 0, last = k + depth == tile.depth;
    pack(a_block(k), a);
    for (int col = 0; col < tile.cols; col += kCols) {
      const int cols = cols_at(col), col_panels = ceil_div(cols, kMicroCols);
      pack(b_block(k, col), b);

      Lookahead ahead;
      const Matrix& whole = p.gate.layout == kGateNone ? p.out : p.pre_activation;
      if (last && whole.data)
        ahead.add(Block(whole, tile.group, tile.row, tile.col + col, tile.rows, cols));
      if (col + cols < tile.cols) {
        ahead.add(b_block(k, col + cols));
      } else if (!last) {
        ahead.add(b_block(k + depth, 0));
        ahead.add(a_block(k + depth));
      }
      ahead.spread_over(row_panels * col_panels * ceil_div(depth, Lookahead::kStride));

      for (int panel = 0, row = 0; panel < row_panels; ++panel) {
        const int rows = (tile.rows - row) / (row_panels - panel);
        // Sums that need not outlive this panel all go to one place, which stays in L1.
        const int kept_row = first && last ? 0 : col / kCols * tile.rows + row;
        const Sums sums{sums_data + kept_row * pitch, pitch};
        with_constant<kMicroRows>(rows, [&](auto height) {
          for (int j = 0; j < cols; j += kMicroCols)
            micro_kernel<height>(a.at(row, 0), b.at(0, j), depth, {sums.at(0, j), pitch}, first,
                                 ahead);
        });
        if (last) finish(p, tile, row, col, rows, cols, sums);
        row += rows;
      }
    }
  }
}

}  // namespace onednn_ops::cpu::blocked
