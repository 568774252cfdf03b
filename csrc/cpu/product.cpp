// Cuts a product into tiles, deals them to the threads, and picks each tile's kernel.
#include <algorithm>
#include <memory>

#include "common/epilogue.hpp"
#include "cpu/blocked.hpp"
#include "cpu/decoding.hpp"
#include "cpu/huge_pages.hpp"
#include "cpu/in_place.hpp"
#include "cpu/integers.hpp"
#include "cpu/matrix_unit.hpp"
#include "cpu/operators.hpp"
#include "cpu/spans.hpp"
#include "cpu/streaming.hpp"
#include "cpu/threads.hpp"
#include "cpu/unit_columns.hpp"

namespace onednn_ops::cpu {
namespace {

// Wide tiles pack a fewer times and stream longer runs of b, until their sums outgrow the cache.
constexpr int kBlockedCols = 512, kMostCols = 2048;

// About 3.7 MiB for each thread that has run a product, of which few tiles touch half.
struct Scratch {
  blocked::Scratch blocked;
  decoding::Scratch streaming;
  unit_columns::Scratch transposed;
  alignas(kCacheLine) float sums[kTileRows * (kMostCols / blocked::kCols) *
                                 Sums::pitch_for(blocked::kCols)];
};

Scratch& thread_scratch() {
  // Zeroed, because kernels also multiply the padding beside a block, and subnormals are slow.
  thread_local const auto scratch = std::make_unique<Scratch>();
  return *scratch;
}

void store_empty_sums(const Product& p, const CpuTile& tile) {
  for (int row = 0; row < tile.rows; ++row) {
    if (!has_epilogue(p) && !p.low_precision) {
      std::memset(address_of(p.out, offset_of(p.out, tile.group, tile.row + row, tile.col)), 0,
                  tile.cols * float_bytes(p.out.type));
      continue;
    }
    for (int col = 0; col < tile.cols; col += kRun) {
      float zeros[kRun] = {};
      finish(p, tile, row, col, 1, lesser<int>(kRun, tile.cols - col), {zeros, 0});
    }
  }
}

void compute(const Product& p, CpuTile tile) {
  if (tile.depth == 0) return store_empty_sums(p, tile);
  Scratch& scratch = thread_scratch();
  if (integers::has_far_points(p, tile)) return integers::multiply(p, tile, scratch.sums);
  const bool on_unit = unit_columns::suits(p, tile);
  if (!on_unit && decoding::suits(p, tile))
    return decoding::multiply(p, tile, scratch.streaming, scratch.sums);
  if (on_unit || in_place::suits(p, tile)) {
    const int stored = on_unit ? unit_columns::multiply(p, tile, scratch.transposed, scratch.sums)
                               : in_place::multiply(p, tile, scratch.transposed, scratch.sums);
    if (stored == tile.cols) return;
    tile.col += stored, tile.cols -= stored;
  }
  if (streaming::suits(p, tile) && !blocked::uses_matrix_unit(p, tile))
    streaming::multiply(p, tile, scratch.streaming, scratch.sums);
  else
    blocked::multiply(p, tile, scratch.blocked, scratch.sums);
}

// The widest tiles that still give every thread several.
Tiling<int64_t> choose_tiling(const Product& p, const std::vector<Span<int64_t>>& spans,
                              int threads) {
  const bool streams = typical_rows(p) <= streaming::kMostRows;
  // Where b streams along its rows, a narrow tile cuts every stream short.
  const int tiles_per_thread = streams && p.b.col_stride == 1 ? 2 : 4;
  const bool short_sums = p.ragged == kRaggedDepth && p.k <= blocked::kDepth * p.groups.count;
  // These multiply so fast that packing a again would show.
  const bool pairs = in_place::suits(p) || (has_matrix_unit() && p.a.type == kBFloat16);
  const bool wide = short_sums || pairs || streams;
  Tiling<int64_t> tiling{kTileRows, wide ? kMostCols : kBlockedCols};
  for (; threads > 1 && tiling.cols > kRun; tiling.cols /= 2) {
    int64_t tiles = 0;
    for (int64_t group = 0; group < p.groups.count; ++group) tiles += tiling.count(p, spans[group]);
    if (tiles >= tiles_per_thread * threads) break;
  }
  return tiling;
}

}  // namespace

void run(const Product& p, int threads) {
  const auto spans = p.ragged == kRaggedNone
                         ? std::vector<Span<int64_t>>(p.groups.count)
                         : spans_of(p.groups, groups_with_padding(p), ragged_size(p));
  const int64_t elements = p.m * p.n * (p.ragged == kRaggedRows ? 1 : p.groups.count);
  const double work = p.ragged == kRaggedDepth ? double(p.m) * p.n * p.k : double(elements) * p.k;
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
