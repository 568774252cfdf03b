#include "cpu/blocked.hpp"

#include <algorithm>

namespace onednn_ops::cpu::blocked {
namespace {

// Walks the cache lines of a block, dense dimension first.
class Prefetcher {
 public:
  Prefetcher() = default;
  explicit Prefetcher(const Block& block) : at_(block.data) {
    const bool dense_rows = block.col_stride == 1;
    if (block.picked || (!dense_rows && block.row_stride != 1)) return;
    const int bits = bits_of(block.type);
    left_in_run_ = run_ = ceil_div((dense_rows ? block.cols : block.rows) * bits, 8 * kCacheLine);
    gap_ = (dense_rows ? block.row_stride : block.col_stride) * bits / 8 - run_ * kCacheLine;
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

// The packed k, in segments whose sums are each multiplied by a row of `scales`.
struct Depth {
  int whole, segment;
  const float* scales;
};

template <class Arithmetic, int Rows>
[[gnu::noinline]] void micro_kernel(const float* a, const float* b, Depth depth, Sums sums,
                                    bool first, Lookahead& ahead) {
  Prefetcher prefetcher = ahead.current();
  const int rate = ahead.rate;
  do {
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
        for (int j = 0; j < kMicroVecs; ++j)
          acc[i][j] = Arithmetic::multiply_add(acc[i][j], a + i * PackedA::kPitch + k, weights[j]);
    };

    for (int left = lesser(depth.whole, depth.segment); left > 0; left -= Lookahead::kStride) {
      prefetcher.advance(rate);
      const int steps = lesser(left, Lookahead::kStride);
      // A step of 16 registers is too short to hide the loop's own instructions.
      if (kRegisters < 32 && !Arithmetic::kPairs && steps == Lookahead::kStride) {
#pragma GCC unroll 8
        for (int k = 0; k < Lookahead::kStride; ++k) step(k);
      } else {
#pragma GCC unroll 1
        for (int k = 0; k < steps; ++k) step(k);
      }
      a += steps;
      b += steps * kMicroCols;
    }

#pragma GCC unroll 4
    for (int j = 0; j < kMicroVecs; ++j) {
      const Vec scale = Arithmetic::kScalesSums ? load(depth.scales + j * kLanes) : Vec{};
#pragma GCC unroll 16
      for (int i = 0; i < Rows; ++i) {
        float* sum = sums.at(i, j * kLanes);
        const Vec more = Arithmetic::kScalesSums ? acc[i][j] * scale : acc[i][j];
        store(sum, Arithmetic::add(first ? Vec{} : load(sum), more));
      }
    }
    first = false, depth.scales += kCols;
  } while (Arithmetic::kScalesSums && (depth.whole -= depth.segment) > 0);
  ahead.queue[ahead.done] = prefetcher;
}

using MicroKernel = decltype(&micro_kernel<Floats, 1>);

template <class Arithmetic>
MicroKernel micro_kernel_for(int rows) {
  MicroKernel kernel;
  with_constant<kMicroRows>(rows, [&](auto height) { kernel = micro_kernel<Arithmetic, height>; });
  return kernel;
}

// Packs a tile's blocks for the fastest arithmetic that is exact for them.
class Packer {
 public:
  Packer(const Product& p, const CpuTile& tile, Scratch& scratch) : scratch_(scratch) {
    if (p.arithmetic == kInt32) kind_ = kInt32;
    const PairsFor pairs(p, tile);
    if (!pairs.suit) return;
    kind_ = kBFloat16, scales_wait_ = pairs.scales_wait;
    if (scales_wait_) segment_ = lesser<int64_t>(block_height(p.b_scaling.scale), 2 * kDepth);
    std::fill_n(scratch.scales[0], kCols, 1.f);
  }

  // How much of k a block may hold.
  int most_depth() const { return kind_ == kFloat32 ? kDepth : 2 * kDepth; }

  // Where pairs would not be exact, each returns false and turns to floats for good.
  bool pack_a(const Part& a) {
    const PackedA to{scratch_.a};
    depth_ = a.cols;
    if (pairs_floats()) return stay_if(pack_pairs<BFloat16Pairs>(a, true, to));
    if (kind_ == kInt32) return pack_pairs<Int16Pairs>(a, true, to);
    return pack_values(a, to), true;
  }

  bool pack_b(Part b) {
    const PackedB to{scratch_.b};
    if (kind_ == kInt32) return pack_pairs<Int16Pairs>(b, false, to);
    if (!pairs_floats()) return pack_values(b, to), true;
    if (scales_wait_) {
      for (int k = 0; k < b.rows; k += segment_)
        expand_scales(b.piece(k, 0, 1, b.cols), scratch_.scales[k / segment_]);
      b.scaling.scale = {};
    }
    return stay_if(pack_pairs<BFloat16Pairs>(b, false, to));
  }

  // Both are for the blocks that were packed last.
  Depth depth(int col) const {
    if (kind_ == kFloat32) return {depth_, kDepth, scratch_.scales[0]};
    return {paired_depth(depth_), segment_ / 2, scratch_.scales[0] + col};
  }
  MicroKernel kernel(int rows) const {
    if (pairs_floats()) return micro_kernel_for<BFloat16Pairs>(rows);
    return kind_ == kInt32 ? micro_kernel_for<Int16Pairs>(rows) : micro_kernel_for<Floats>(rows);
  }

 private:
  bool stay_if(bool exact) {
    if (!exact) kind_ = kFloat32;
    return exact;
  }
  // The first term keeps the code out of the libraries that never use it.
  bool pairs_floats() const { return kLanes == 16 && kind_ == kBFloat16; }

  Scratch& scratch_;
  int32_t kind_ = kFloat32;
  int depth_ = 0, segment_ = 2 * kDepth;
  bool scales_wait_ = false;
};

// Adds the products of `depth` of k to the sums of the tile's columns from `col` on.
void add_depth(const Product& p, const CpuTile& tile, Packer& packer, Scratch& scratch,
               float* sums_data, int64_t k, int depth, int col) {
  const PackedA a{scratch.a};
  const PackedB b{scratch.b};
  const auto b_part = [&](int64_t k, int depth, int col) {
    return Part::of_b(p, tile, k, depth).piece(0, col, depth, kCols);
  };
  // Equal shares, because a micro-kernel of one or two rows waits on its own results.
  const int row_panels = ceil_div(tile.rows, kMicroRows);
  const int pitch = Sums::pitch_for(kCols);
  const int next_depth = lesser<int64_t>(depth, tile.depth - k - depth);
  const bool first = k == 0, last = next_depth == 0;

  const bool packed = packer.pack_a(Part::of_a(p, tile, k, depth));
  for (; packed && col < tile.cols && packer.pack_b(b_part(k, depth, col)); col += kCols) {
    const int cols = lesser(kCols, tile.cols - col), col_panels = ceil_div(cols, kMicroCols);
    Lookahead ahead;
    const Matrix& whole = p.gate.layout == kGateNone ? p.out : p.pre_activation;
    if (last && whole.data)
      ahead.add(Block(whole, tile.group, tile.row, tile.col + col, tile.rows, cols));
    if (col + cols < tile.cols) {
      ahead.add(Block(b_part(k, depth, col + cols)));
    } else if (!last) {
      ahead.add(Block(b_part(k + depth, next_depth, 0)));
      ahead.add(Block(Part::of_a(p, tile, k + depth, next_depth)));
    }
    ahead.spread_over(row_panels * col_panels *
                      ceil_div(packer.depth(0).whole, Lookahead::kStride));

    for (int panel = 0, row = 0; panel < row_panels; ++panel) {
      const int rows = (tile.rows - row) / (row_panels - panel);
      // Sums that need not outlive this panel all go to one place, which stays in L1.
      const int kept_row = first && last ? 0 : col / kCols * tile.rows + row;
      const Sums sums{sums_data + kept_row * pitch, pitch};
      const MicroKernel kernel = packer.kernel(rows);
      for (int j = 0; j < cols; j += kMicroCols)
        kernel(a.at(row, 0), b.at(0, j), packer.depth(j), {sums.at(0, j), pitch}, first, ahead);
      if (last) finish(p, tile, row, col, rows, cols, sums);
      row += rows;
    }
  }
  // What pairs could not take is left to floats.
  for (int done = 0; col < tile.cols && done < depth; done += kDepth)
    add_depth(p, tile, packer, scratch, sums_data, k + done, lesser(kDepth, depth - done), col);
}

}  // namespace

void multiply(const Product& p, const CpuTile& tile, Scratch& scratch, float* sums_data) {
  Packer packer(p, tile, scratch);
  for (int64_t k = 0, depth; k < tile.depth; k += depth) {
    depth = lesser<int64_t>(packer.most_depth(), tile.depth - k);
    add_depth(p, tile, packer, scratch, sums_data, k, depth, 0);
  }
}

}  // namespace onednn_ops::cpu::blocked
