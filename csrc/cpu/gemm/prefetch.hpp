// Prefetches into L2 what a kernel touches next, a few lines at a time under its arithmetic.
#pragma once
#include "cpu/gemm/pack.hpp"

namespace onednn_ops::cpu {

// Walks the cache lines of a block, dense dimension first.
class Prefetcher {
 public:
  Prefetcher() = default;
  explicit Prefetcher(const Block& block) : at_(block.data) {
    const bool dense_rows = block.col_stride == 1;
    if (block.picked || (!dense_rows && block.row_stride != 1)) return;
    const int bits = bits_of(block.type);
    left_in_vector_ = vector_ =
        ceil_div((dense_rows ? block.cols : block.rows) * bits, 8 * kCacheLine);
    gap_ = (dense_rows ? block.row_stride : block.col_stride) * bits / 8 - vector_ * kCacheLine;
    left_ = vector_ * (dense_rows ? block.rows : block.cols);
  }

  int left() const { return left_; }

  ONEDNN_OPS_INLINE void advance(int lines) {
    for (lines = min(lines, left_), left_ -= lines; lines > 0; --lines) {
      __builtin_prefetch(at_, 0, 2);
      at_ += kCacheLine;
      if (--left_in_vector_ == 0) at_ += gap_, left_in_vector_ = vector_;
    }
  }

 private:
  const char* at_ = nullptr;
  int64_t gap_ = 0;
  int vector_ = 0, left_in_vector_ = 0, left_ = 0;
};

// The blocks that are touched next, and how many of their lines to fetch in each stride of a
// kernel.
struct PrefetchPlan {
  static constexpr int kFastest = 8;
  Prefetcher queue[3];
  int count = 0, done = 0, lines = 0, rate = 0;

  void add(const Block& block) { lines += (queue[count++] = Prefetcher(block)).left(); }
  void spread_over(int strides) { rate = min(ceil_div(lines, strides), kFastest); }
  Prefetcher& current() {
    if (queue[done].left() == 0 && done + 1 < count) ++done;
    return queue[done];
  }
};

}  // namespace onednn_ops::cpu
