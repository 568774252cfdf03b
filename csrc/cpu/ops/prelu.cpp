// PReLU, in tiles of one chunk by some groups by a strip of columns.
#include "common/prelu.hpp"

#include <algorithm>

#include "common/prelu_integers.hpp"
#include "cpu/huge_pages.hpp"
#include "cpu/operators.hpp"
#include "cpu/ops/vectors.hpp"

namespace onednn_ops::cpu {
namespace {

// A tile takes about this many neighbouring elements at a time, which keeps prefetchers going.
constexpr int kStrip = 1024;
constexpr int kWideVector =
    64;  // two whole vectors of 16-bit elements, and a usual count of channels
constexpr int64_t kTaskElements = 1 << 14;

struct Tiling {
  int pitch;       // a group's slopes, and its sums: one for each column, or else for each lane
  int groups;      // in a tile
  int64_t strips;  // in a row
  int64_t blocks;  // of groups
  int64_t extent;  // a chunk's rows, or its elements if the columns share a slope

  explicit Tiling(const Prelu& p) {
    const int width = min<int64_t>(ceil_div(p.cols, kShortVector) * kShortVector, kStrip);
    pitch = !p.cols_share ? width : p.cols < kVector ? kShortVector : kVector;
    groups = kStrip / width;
    // A group's rows lie far apart, so a tile takes the same row of several groups in turn.
    if (p.cols_share && p.rows > 1 && pitch == kVector)
      groups = min<int64_t>(kStrip / kVector, ceil_div(kTaskElements, p.cols));
    strips = p.cols_share ? 1 : ceil_div(p.cols, kStrip);
    blocks = ceil_div(p.groups, groups);
    extent = p.cols_share ? ceil_div(p.rows * p.cols, p.chunks * kVector) * kVector
                          : ceil_div(p.rows, p.chunks);
  }
};

// prelu_vector for whole vectors of dense rows, whose values never leave the registers.
template <bool Backward, int N, class T>
ONEDNN_OPS_INLINE void dense_vector(const T* x, const T* grad, T* out, const float* slopes,
                                    float* sums) {
  ONEDNN_OPS_EACH_LANE
  for (int i = 0; i < N; ++i) {
    const float input = widen(x[i]), value = Backward ? widen(grad[i]) : input;
    narrow(prelu_scaled(input, value, slopes[i]), out[i]);
    if constexpr (Backward) sums[i] += prelu_term(input, value);
  }
}

template <bool Backward>
class PreluTile {
 public:
  PreluTile(const Prelu& problem, const Tiling& tiling, int64_t index)
      : p(problem), pitch_(tiling.pitch), extent_(tiling.extent) {
    const auto [rest, strip] = divide(index, tiling.strips);
    const auto [chunk, block] = divide(rest, tiling.blocks);
    begin_ = chunk * extent_;
    first_col_ = strip * kStrip;
    width_ = p.cols_share ? pitch_ : min<int64_t>(kStrip, p.cols - first_col_);
    groups_ = min<int64_t>(tiling.groups, p.groups - block * tiling.groups);
    for (int g = 0; g < groups_; ++g) {
      starts_[g] = start_of_group(p, block * tiling.groups + g, chunk);
      for_each_vector(width_, [&](int col, auto length) ONEDNN_OPS_INLINE_LAMBDA {
        load_cols(p.weight, starts_[g].weight, first_col_ + col, width_ - col,
                  vector_at<length>(slopes_ + g * pitch_ + col));
      });
    }
    if (Backward) std::fill_n(acc_, groups_ * pitch_, 0.f);
  }

  void solve() {
    if (p.cols_share) {
      int64_t left = min(extent_, p.rows * p.cols - begin_);
      for (auto [row, col] = divide(begin_, p.cols); left > 0; ++row, col = 0) {
        const int64_t count = min(left, p.cols - col);
        take<true>(row, col, count);
        left -= count;
      }
    } else {
      for (int64_t row = begin_; row < min(begin_ + extent_, p.rows); ++row)
        take<false>(row, first_col_, width_);
    }
    if (p.sums.data) store_accumulators();
  }

 private:
  template <bool ColsShare>
  ONEDNN_OPS_INLINE void take(int64_t row, int64_t first, int64_t count) {
    const bool dense = p.out.data && p.x.col_stride == 1 && (!Backward || p.grad.col_stride == 1);
    const int64_t whole = dense ? count / kShortVector * kShortVector : 0;
    for (int g = 0; g < groups_; ++g) {
      if (whole)
        with_float_type(p.x.type, [&](auto type) ONEDNN_OPS_INLINE_LAMBDA {
          take_dense<ColsShare, decltype(type)>(g, row, first, whole);
        });
      for_each_vector(count - whole, [&](int64_t rest, auto length) ONEDNN_OPS_INLINE_LAMBDA {
        const int64_t col = whole + rest;
        const int slot = g * pitch_ + (ColsShare ? 0 : col);
        prelu_vector<Backward, length>(p, starts_[g], row, first + col,
                                       min<int64_t>(length(), count - col), slopes_ + slot,
                                       acc_ + slot);
      });
    }
  }

  // x, the gradient and the result always have one type.
  template <bool ColsShare, class T>
  ONEDNN_OPS_INLINE void take_dense(int g, int64_t row, int64_t first, int64_t count) {
    PreluOffsets at = starts_[g];
    row = move_along(p.inner_rows, row, at);
    const auto start = [&](const Matrix& matrix, int64_t offset) {
      return static_cast<T*>(matrix.data) + offset + row * matrix.row_stride + first;
    };
    const T *const x = start(p.x, at.x), *const grad = Backward ? start(p.grad, at.grad) : x;
    T* const out = start(p.out, at.out);
    const auto run = [&](int64_t col, auto length) ONEDNN_OPS_INLINE_LAMBDA {
      const int slot = g * pitch_ + (ColsShare ? 0 : col);
      dense_vector<Backward, length>(x + col, grad + col, out + col, slopes_ + slot, acc_ + slot);
    };
    int64_t col = 0;
    if (pitch_ >= kWideVector)
      for (; col + kWideVector <= count; col += kWideVector)
        run(col, std::integral_constant<int, kWideVector>{});
    for (; col < count; col += kShortVector) run(col, std::integral_constant<int, kShortVector>{});
  }

  void store_accumulators() {
    const int count = p.cols_share ? 1 : width_;
    for (int g = 0; g < groups_; ++g) {
      float* const sums = acc_ + g * pitch_;
      if (p.cols_share)
        for (int half = pitch_ / 2; half > 0; half /= 2)
          for (int i = 0; i < half; ++i) sums[i] += sums[half + i];
      for_each_vector(count, [&](int col, auto length) ONEDNN_OPS_INLINE_LAMBDA {
        store_vector(p.sums, starts_[g].sums + (first_col_ + col) * p.sums.col_stride, count - col,
                     vector_at<length>(sums + col), p.sums.col_stride);
      });
    }
  }

  const Prelu p;  // a copy, which the compiler knows that no store changes
  const int pitch_;
  const int64_t extent_;
  int64_t begin_, first_col_;
  int width_, groups_;
  PreluOffsets starts_[kStrip / kShortVector];
  alignas(64) float slopes_[kStrip], acc_[kStrip];
};

}  // namespace

void run(const Prelu& p, int threads) {
  const int64_t elements = p.groups * p.rows * p.cols;
  prefer_huge_pages(p.out, elements);
  if (elements < kSerialWork) threads = 1;
  if (has_integers(p))
    return share_vectors(
        threads, p.groups * p.rows, p.cols, 1,
        [&](int64_t line, int64_t col, auto length) { prelu_integers<length>(p, line, col); });
  const Tiling tiling(p);
  const int64_t tiles = p.chunks * tiling.blocks * tiling.strips;
  const int64_t per_task = ceil_div(kTaskElements, ceil_div(elements, tiles));
  run_tasks(threads, ceil_div(tiles, per_task), [&](int64_t task) {
    for (int64_t tile = task * per_task; tile < min(tiles, (task + 1) * per_task); ++tile) {
      if (p.grad.data)
        PreluTile<true>(p, tiling, tile).solve();
      else
        PreluTile<false>(p, tiling, tile).solve();
    }
  });
}

}  // namespace onednn_ops::cpu
