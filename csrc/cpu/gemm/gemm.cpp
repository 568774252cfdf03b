// Cuts a GEMM into tiles, deals them to the threads, and picks each tile's kernel.
#include <algorithm>
#include <memory>

#include "common/epilogue.hpp"
#include "cpu/gemm/amx_gemm_transposed.hpp"
#include "cpu/gemm/blocked.hpp"
#include "cpu/gemm/gemm_avx512_bf16.hpp"
#include "cpu/gemm/gemm_int32.hpp"
#include "cpu/gemm/gemv.hpp"
#include "cpu/gemm/gemv_quantized.hpp"
#include "cpu/huge_pages.hpp"
#include "cpu/operators.hpp"
#include "cpu/simd/amx.hpp"
#include "cpu/spans.hpp"
#include "cpu/threads.hpp"

namespace onednn_ops::cpu {
namespace {

// Wide tiles repack the operand a less often and read longer stretches of b, until their
// accumulators outgrow the cache.
constexpr int kBlockedCols = 512, kMaxCols = 2048;

// About 3.7 MiB for each thread that has run a GEMM, of which few tiles touch half.
struct Scratch {
  blocked::Scratch blocked;
  gemv_quantized::Scratch gemv;
  amx_gemm_transposed::Scratch transposed;
  alignas(kCacheLine) float acc[kTileRows * (kMaxCols / blocked::kCols) *
                                Accumulators::pitch_for(blocked::kCols)];
};

Scratch& thread_scratch() {
  // Zeroed, because kernels also multiply the padding beside a block, and subnormals are slow.
  thread_local const auto scratch = std::make_unique<Scratch>();
  return *scratch;
}

void store_empty_tile(const Gemm& p, const CpuTile& tile) {
  for (int row = 0; row < tile.rows; ++row) {
    if (!has_epilogue(p) && !p.low_precision) {
      std::memset(address_of(p.out, offset_of(p.out, tile.group, tile.row + row, tile.col)), 0,
                  tile.cols * float_bytes(p.out.type));
      continue;
    }
    for (int col = 0; col < tile.cols; col += kVector) {
      float zeros[kVector] = {};
      finish(p, tile, row, col, 1, min<int>(kVector, tile.cols - col), {zeros, 0});
    }
  }
}

void compute(const Gemm& p, CpuTile tile) {
  if (tile.k_size == 0) return store_empty_tile(p, tile);
  Scratch& scratch = thread_scratch();
  if (gemm_int32::has_far_points(p, tile)) return gemm_int32::multiply(p, tile, scratch.acc);
  const bool on_amx = amx_gemm_transposed::suits(p, tile);
  if (!on_amx && gemv_quantized::suits(p, tile))
    return gemv_quantized::multiply(p, tile, scratch.gemv, scratch.acc);
  if (on_amx || gemm_avx512_bf16::suits(p, tile)) {
    const int stored = on_amx
                           ? amx_gemm_transposed::multiply(p, tile, scratch.transposed, scratch.acc)
                           : gemm_avx512_bf16::multiply(p, tile, scratch.transposed, scratch.acc);
    if (stored == tile.cols) return;
    tile.col += stored, tile.cols -= stored;
  }
  if (gemv::suits(p, tile) && !blocked::uses_amx(p, tile))
    gemv::multiply(p, tile, scratch.gemv, scratch.acc);
  else
    blocked::multiply(p, tile, scratch.blocked, scratch.acc);
}

// The widest tiles that still give every thread several.
Tiling<int64_t> choose_tiling(const Gemm& p, const std::vector<Span<int64_t>>& spans, int threads) {
  const bool streams = typical_rows(p) <= gemv::kMaxRows;
  // Where b is dense along its rows, narrow tiles would break the hardware prefetcher's streams.
  const int tiles_per_thread = streams && p.b.col_stride == 1 ? 2 : 4;
  const bool short_k = p.ragged == kRaggedK && p.k <= blocked::kBlockK * p.groups.count;
  // The bfloat16 kernels are so fast that repacking a for each narrow tile would dominate.
  const bool pairs = gemm_avx512_bf16::suits(p) || (has_amx() && p.a.type == kBFloat16);
  const bool wide = short_k || pairs || streams;
  Tiling<int64_t> tiling{kTileRows, wide ? kMaxCols : kBlockedCols};
  for (; threads > 1 && tiling.cols > kVector; tiling.cols /= 2) {
    int64_t tiles = 0;
    for (int64_t group = 0; group < p.groups.count; ++group) tiles += tiling.count(p, spans[group]);
    if (tiles >= tiles_per_thread * threads) break;
  }
  return tiling;
}

}  // namespace

void run(const Gemm& p, int threads) {
  const auto spans = p.ragged == kRaggedNone
                         ? std::vector<Span<int64_t>>(p.groups.count)
                         : spans_of(p.groups, groups_with_padding(p), ragged_size(p));
  const int64_t elements = p.m * p.n * (p.ragged == kRaggedRows ? 1 : p.groups.count);
  const double work = p.ragged == kRaggedK ? double(p.m) * p.n * p.k : double(elements) * p.k;
  if (work + elements < kSerialWork) threads = 1;
  const Tiling<int64_t> tiling = choose_tiling(p, spans, threads);

  std::vector<int64_t> first_tile{0};
  for (const auto& span : spans) first_tile.push_back(first_tile.back() + tiling.count(p, span));
  prefer_huge_pages(p.out, p.gate.layout == kGateNone ? elements : elements / 2);
  prefer_huge_pages(p.pre_activation, elements);

  run_tasks(threads, first_tile.back(), [&](int64_t place) {
    const int64_t group =
        std::upper_bound(first_tile.begin(), first_tile.end(), place) - first_tile.begin() - 1;
    for_each_pass(p, tiling.tile(p, group, spans[group], place - first_tile[group]),
                  [&](const CpuTile& tile) { compute(p, tile); });
  });
}

}  // namespace onednn_ops::cpu
