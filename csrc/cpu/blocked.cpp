#include "cpu/blocked.hpp"

#include <algorithm>
#include <optional>

#include "cpu/unit_blocks.hpp"

namespace onednn_ops::cpu::blocked {
namespace {

// The vector kernel prefetches once in this much of k.
constexpr int kStride = 8;
// The matrix unit pads k to 32, and vectors are faster for less than half of that.
constexpr int kLeastUnitDepth = 16;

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

    for (int left = lesser(depth.whole, depth.segment); left > 0; left -= kStride) {
      prefetcher.advance(rate);
      const int steps = lesser(left, kStride);
      // A step of 16 registers is too short to hide the loop's own instructions.
      if (kRegisters < 32 && !Arithmetic::kPairs && steps == kStride) {
#pragma GCC unroll 8
        for (int k = 0; k < kStride; ++k) step(k);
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
    if (uses_matrix_unit(p, tile)) unit_.emplace(scratch);
    const PairsFor pairs(p, tile);
    if (!pairs.suit && !unit_) return;
    kind_ = kBFloat16, scales_wait_ = pairs.scales_wait;
    if (scales_wait_) segment_ = lesser<int64_t>(block_height(p.b_scaling.scale), 2 * kDepth);
    std::fill_n(scratch.scales[0], kCols, 1.f);
  }

  // How much of k a block may hold.
  int most_depth() const { return kind_ == kFloat32 ? kDepth : 2 * kDepth; }

  // Where pairs would not be exact, each returns false and turns to floats for good.
  bool pack_a(const Part& a) {
    const PackedA to{scratch_.a};
    rows_ = a.rows, depth_ = a.cols;
    if (on_unit()) return stay_if(unit_->pack_a(a));
    if (pairs_floats()) return stay_if(pack_pairs<BFloat16Pairs>(a, true, to));
    if (kind_ == kInt32) return pack_pairs<Int16Pairs>(a, true, to);
    return pack_values(a, to), true;
  }

  bool pack_b(Part b) {
    const PackedB to{scratch_.b};
    if (on_unit()) return stay_if(unit_->pack_b(b));
    if (kind_ == kInt32) return pack_pairs<Int16Pairs>(b, false, to);
    if (!pairs_floats()) return pack_values(b, to), true;
    if (scales_wait_) {
      for (int k = 0; k < b.rows; k += segment_)
        expand_scales(b.piece(k, 0, 1, b.cols), scratch_.scales[k / segment_]);
      b.scaling.scale = {};
    }
    return stay_if(pack_pairs<BFloat16Pairs>(b, false, to));
  }

  // The rest is for the blocks that were packed last.

  // The rows of the panel that starts at `row`. The vector kernel's are equal shares, because one
  // of one or two rows waits on its own results.
  int panel_rows(int row) const {
    const int left = rows_ - row;
    return on_unit() ? lesser(left, kUnitBlock) : left / ceil_div(left, kMicroRows);
  }
  // How often the micro-kernels prefetch for kMicroCols columns.
  int strides() const {
    if (on_unit()) return ceil_div(rows_, kUnitBlock) * unit_->steps();
    return ceil_div(rows_, kMicroRows) * ceil_div(depth(0).whole, kStride);
  }
  void multiply(int row, int rows, int cols, Sums sums, bool first, Lookahead& ahead) const {
    if (on_unit()) return unit_->multiply(row, rows, sums, first, ahead);
    const MicroKernel multiply_panel = kernel(rows);
    for (int col = 0; col < cols; col += kMicroCols)
      multiply_panel(PackedA{scratch_.a}.at(row, 0), PackedB{scratch_.b}.at(0, col), depth(col),
                     {sums.at(0, col), sums.pitch}, first, ahead);
  }

 private:
  Depth depth(int col) const {
    if (kind_ == kFloat32) return {depth_, kDepth, scratch_.scales[0]};
    return {paired_depth(depth_), segment_ / 2, scratch_.scales[0] + col};
  }
  MicroKernel kernel(int rows) const {
    if (pairs_floats()) return micro_kernel_for<BFloat16Pairs>(rows);
    return kind_ == kInt32 ? micro_kernel_for<Int16Pairs>(rows) : micro_kernel_for<Floats>(rows);
  }

  bool stay_if(bool exact) {
    if (!exact) kind_ = kFloat32;
    return exact;
  }
  // The first term keeps the code out of the libraries that never use it.
  bool pairs_floats() const { return kLanes == 16 && kind_ == kBFloat16; }
  bool on_unit() const { return pairs_floats() && unit_; }

  Scratch& scratch_;
  int32_t kind_ = kFloat32;
  std::optional<UnitBlocks> unit_;
  int rows_ = 0, depth_ = 0, segment_ = 2 * kDepth;
  bool scales_wait_ = false;
};

// Adds the products of `depth` of k to the sums of the tile's columns from `col` on.
void add_depth(const Product& p, const CpuTile& tile, Packer& packer, float* sums_data, int64_t k,
               int depth, int col) {
  const auto b_part = [&](int64_t k, int depth, int col) {
    return Part::of_b(p, tile, k, depth).piece(0, col, depth, kCols);
  };
  // The matrix unit writes whole registers.
  const int pitch = Sums::pitch_for(kCols), kept_rows = ceil_div(tile.rows, kUnitSide) * kUnitSide;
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
    ahead.spread_over(col_panels * packer.strides());

    for (int row = 0, rows; row < tile.rows; row += rows) {
      rows = packer.panel_rows(row);
      // Sums that need not outlive this panel all go to one place, which stays in L1.
      const int kept_row = first && last ? 0 : col / kCols * kept_rows + row;
      const Sums sums{sums_data + kept_row * pitch, pitch};
      packer.multiply(row, rows, cols, sums, first, ahead);
      if (last) finish(p, tile, row, col, rows, cols, sums);
    }
  }
  // What pairs could not take is left to floats.
  for (int done = 0; col < tile.cols && done < depth; done += kDepth)
    add_depth(p, tile, packer, sums_data, k + done, lesser(kDepth, depth - done), col);
}

}  // namespace

bool uses_matrix_unit(const Product& p, const CpuTile& tile) {
  return has_matrix_unit() && p.arithmetic != kInt32 && tile.rows >= kFewestUnitRows &&
         tile.depth >= kLeastUnitDepth && BFloat16Pairs::may_hold(p.a.type, p.a_scaling) &&
         BFloat16Pairs::may_hold(p.b.type, p.b_scaling);
}

void multiply(const Product& p, const CpuTile& tile, Scratch& scratch, float* sums_data) {
  Packer packer(p, tile, scratch);
  for (int64_t k = 0, depth; k < tile.depth; k += depth) {
    depth = lesser<int64_t>(packer.most_depth(), tile.depth - k);
    add_depth(p, tile, packer, sums_data, k, depth, 0);
  }
}

}  // namespace onednn_ops::cpu::blocked
