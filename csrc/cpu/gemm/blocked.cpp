#include "cpu/gemm/blocked.hpp"

#include <algorithm>
#include <optional>

#include "cpu/gemm/amx_gemm.hpp"

namespace onednn_ops::cpu::blocked {
namespace {

// The vector kernel prefetches once in this much of k.
constexpr int kStride = 8;
// AMX pads k to 32, and vectors are faster for less than half of that.
constexpr int kMinAmxK = 16;

// The packed k, in segments whose accumulators are each multiplied by a row of `scales`.
struct BlockK {
  int whole, segment;
  const float* scales;
};

template <class Arithmetic, int Rows>
[[gnu::noinline]] void micro_kernel(const float* a, const float* b, BlockK k_size, Accumulators acc,
                                    bool first, PrefetchPlan& ahead) {
  Prefetcher prefetcher = ahead.current();
  const int rate = ahead.rate;
  do {
    Vec partial[Rows][kMicroVecs];
#pragma GCC unroll 16
    for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 4
      for (int j = 0; j < kMicroVecs; ++j) partial[i][j] = Vec{};

    const auto step = [&](int k) ONEDNN_OPS_INLINE_LAMBDA {
      Vec weights[kMicroVecs];
#pragma GCC unroll 4
      for (int j = 0; j < kMicroVecs; ++j) weights[j] = load(b + k * kMicroCols + j * kLanes);
#pragma GCC unroll 16
      for (int i = 0; i < Rows; ++i)
#pragma GCC unroll 4
        for (int j = 0; j < kMicroVecs; ++j)
          partial[i][j] =
              Arithmetic::multiply_add(partial[i][j], a + i * PackedA::kPitch + k, weights[j]);
    };

    for (int left = min(k_size.whole, k_size.segment); left > 0; left -= kStride) {
      prefetcher.advance(rate);
      const int steps = min(left, kStride);
      // With only 16 registers, one step is too short to hide the loop's overhead.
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
      const Vec scale = Arithmetic::kScalesAccumulators ? load(k_size.scales + j * kLanes) : Vec{};
#pragma GCC unroll 16
      for (int i = 0; i < Rows; ++i) {
        float* sum = acc.at(i, j * kLanes);
        const Vec more = Arithmetic::kScalesAccumulators ? partial[i][j] * scale : partial[i][j];
        store(sum, Arithmetic::add(first ? Vec{} : load(sum), more));
      }
    }
    first = false, k_size.scales += kCols;
  } while (Arithmetic::kScalesAccumulators && (k_size.whole -= k_size.segment) > 0);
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
  Packer(const Gemm& p, const CpuTile& tile, Scratch& scratch) : scratch_(scratch) {
    if (p.arithmetic == kInt32) kind_ = kInt32;
    if (uses_amx(p, tile)) amx_.emplace(scratch);
    const PairsFor pairs(p, tile);
    if (!pairs.suit && !amx_) return;
    kind_ = kBFloat16, scales_wait_ = pairs.scales_wait;
    if (scales_wait_) segment_ = min<int64_t>(block_height(p.b_scaling.scale), 2 * kBlockK);
    std::fill_n(scratch.scales[0], kCols, 1.f);
  }

  // How much of k a block may hold.
  int max_k_size() const { return kind_ == kFloat32 ? kBlockK : 2 * kBlockK; }

  // These return false if 16-bit pairs would not be exact, and the tile then stays in float32.
  bool pack_a(const Part& a) {
    const PackedA to{scratch_.a};
    rows_ = a.rows, k_size_ = a.cols;
    if (on_amx()) return stay_if(amx_->pack_a(a));
    if (pairs_floats()) return stay_if(pack_pairs<BFloat16Pairs>(a, true, to));
    if (kind_ == kInt32) return pack_pairs<Int16Pairs>(a, true, to);
    return pack_values(a, to), true;
  }

  bool pack_b(Part b) {
    const PackedB to{scratch_.b};
    if (on_amx()) return stay_if(amx_->pack_b(b));
    if (kind_ == kInt32) return pack_pairs<Int16Pairs>(b, false, to);
    if (!pairs_floats()) return pack_values(b, to), true;
    if (scales_wait_) {
      for (int k = 0; k < b.rows; k += segment_)
        broadcast_scales(b.piece(k, 0, 1, b.cols), scratch_.scales[k / segment_]);
      b.scaling.scale = {};
    }
    return stay_if(pack_pairs<BFloat16Pairs>(b, false, to));
  }

  // The members below describe the blocks that were packed last.

  // The height of the panel that starts at `row`. The vector kernel's panels are equally high,
  // because one of one or two rows is bound by FMA latency.
  int panel_rows(int row) const {
    const int left = rows_ - row;
    return on_amx() ? min(left, kAmxBlock) : left / ceil_div(left, kMicroRows);
  }
  // How often the micro-kernels prefetch for kMicroCols columns.
  int strides() const {
    if (on_amx()) return ceil_div(rows_, kAmxBlock) * amx_->steps();
    return ceil_div(rows_, kMicroRows) * ceil_div(k_size(0).whole, kStride);
  }
  void multiply(int row, int rows, int cols, Accumulators acc, bool first,
                PrefetchPlan& ahead) const {
    if (on_amx()) return amx_->multiply(row, rows, acc, first, ahead);
    const MicroKernel multiply_panel = kernel(rows);
    for (int col = 0; col < cols; col += kMicroCols)
      multiply_panel(PackedA{scratch_.a}.at(row, 0), PackedB{scratch_.b}.at(0, col), k_size(col),
                     {acc.at(0, col), acc.pitch}, first, ahead);
  }

 private:
  BlockK k_size(int col) const {
    if (kind_ == kFloat32) return {k_size_, kBlockK, scratch_.scales[0]};
    return {paired_k_size(k_size_), segment_ / 2, scratch_.scales[0] + col};
  }
  MicroKernel kernel(int rows) const {
    if (pairs_floats()) return micro_kernel_for<BFloat16Pairs>(rows);
    return kind_ == kInt32 ? micro_kernel_for<Int16Pairs>(rows) : micro_kernel_for<Floats>(rows);
  }

  bool stay_if(bool exact) {
    if (!exact) kind_ = kFloat32;
    return exact;
  }
  // The compile-time condition keeps AMX code out of the libraries that never use it.
  bool pairs_floats() const { return kLanes == 16 && kind_ == kBFloat16; }
  bool on_amx() const { return pairs_floats() && amx_; }

  Scratch& scratch_;
  int32_t kind_ = kFloat32;
  std::optional<AmxBlocks> amx_;
  int rows_ = 0, k_size_ = 0, segment_ = 2 * kBlockK;
  bool scales_wait_ = false;
};

// Adds the products of `k_size` of k to the accumulators of the tile's columns from `col` on.
void add_k_block(const Gemm& p, const CpuTile& tile, Packer& packer, float* acc_data, int64_t k,
                 int k_size, int col) {
  const auto b_part = [&](int64_t k, int k_size, int col) {
    return Part::of_b(p, tile, k, k_size).piece(0, col, k_size, kCols);
  };
  // AMX writes whole registers.
  const int pitch = Accumulators::pitch_for(kCols),
            kept_rows = ceil_div(tile.rows, kAmxSide) * kAmxSide;
  const int next_k_size = min<int64_t>(k_size, tile.k_size - k - k_size);
  const bool first = k == 0, last = next_k_size == 0;

  const bool packed = packer.pack_a(Part::of_a(p, tile, k, k_size));
  for (; packed && col < tile.cols && packer.pack_b(b_part(k, k_size, col)); col += kCols) {
    const int cols = min(kCols, tile.cols - col), col_panels = ceil_div(cols, kMicroCols);
    PrefetchPlan ahead;
    const Matrix& whole = p.gate.layout == kGateNone ? p.out : p.pre_activation;
    if (last && whole.data)
      ahead.add(Block(whole, tile.group, tile.row, tile.col + col, tile.rows, cols));
    if (col + cols < tile.cols) {
      ahead.add(Block(b_part(k, k_size, col + cols)));
    } else if (!last) {
      ahead.add(Block(b_part(k + k_size, next_k_size, 0)));
      ahead.add(Block(Part::of_a(p, tile, k + k_size, next_k_size)));
    }
    ahead.spread_over(col_panels * packer.strides());

    for (int row = 0, rows; row < tile.rows; row += rows) {
      rows = packer.panel_rows(row);
      // Accumulators that need not outlive this panel all go to one place, which stays in L1.
      const int kept_row = first && last ? 0 : col / kCols * kept_rows + row;
      const Accumulators acc{acc_data + kept_row * pitch, pitch};
      packer.multiply(row, rows, cols, acc, first, ahead);
      if (last) finish(p, tile, row, col, rows, cols, acc);
    }
  }
  // Redo in float32 what 16-bit pairs could not hold exactly.
  for (int done = 0; col < tile.cols && done < k_size; done += kBlockK)
    add_k_block(p, tile, packer, acc_data, k + done, min(kBlockK, k_size - done), col);
}

}  // namespace

bool uses_amx(const Gemm& p, const CpuTile& tile) {
  return has_amx() && p.arithmetic != kInt32 && tile.rows >= kMinAmxRows &&
         tile.k_size >= kMinAmxK && BFloat16Pairs::may_hold(p.a.type, p.a_scaling) &&
         BFloat16Pairs::may_hold(p.b.type, p.b_scaling);
}

void multiply(const Gemm& p, const CpuTile& tile, Scratch& scratch, float* acc_data) {
  Packer packer(p, tile, scratch);
  for (int64_t k = 0, k_size; k < tile.k_size; k += k_size) {
    k_size = min<int64_t>(packer.max_k_size(), tile.k_size - k);
    add_k_block(p, tile, packer, acc_data, k, k_size, 0);
  }
}

}  // namespace onednn_ops::cpu::blocked
