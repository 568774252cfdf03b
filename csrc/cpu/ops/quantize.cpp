// Quantizes a few blocks at a time, so that encoding finds in the cache what measuring has read.
// Each step is a plain loop over a piece of a row, which the compiler vectorises.
#include "common/quantize.hpp"
#include "common/tiles.hpp"

#include <algorithm>
#include <vector>

#include "cpu/huge_pages.hpp"
#include "cpu/operators.hpp"
#include "cpu/simd/simd.hpp"
#include "cpu/threads.hpp"

namespace onednn_ops::cpu {
namespace {

constexpr int kPiece = 512;
// Of a transposed input, a task takes enough rows to use all of each cache line.
constexpr int kTransposedRows = 32;

struct Tile {
  int64_t group;
  Span<int64_t> rows, cols;
};

// Cuts each matrix of a stack into tiles of one size.
struct Tiling {
  Tile whole;
  int64_t rows, cols;

  int64_t across() const { return max<int64_t>(ceil_div(length(whole.cols), cols), 1); }
  int64_t per_group() const {
    return across() * max<int64_t>(ceil_div(length(whole.rows), rows), 1);
  }
  Tile operator[](int64_t index) const {
    const auto [group, in_group] = divide(index, per_group());
    const auto [down, along] = divide(in_group, across());
    return {whole.group + group, part(whole.rows, down, rows), part(whole.cols, along, cols)};
  }

  static int64_t length(Span<int64_t> span) { return span.end - span.begin; }
  static Span<int64_t> part(Span<int64_t> span, int64_t index, int64_t size) {
    const int64_t begin = span.begin + index * size;
    return {begin, min(begin + size, span.end)};
  }
};

// A tile of the input as dense rows. Any other layout is gathered once, into `staged_`.
class Source {
 public:
  Source(const Matrix& in, const Tile& tile) : type_(in.type), tile_(tile) {
    const int64_t rows = Tiling::length(tile.rows), cols = Tiling::length(tile.cols);
    origin_ = address_of(in, offset_of(in, tile.group, tile.rows.begin, tile.cols.begin));
    row_stride_ = in.row_stride;
    if (in.col_stride == 1) return;
    // The padding keeps a column's elements out of one cache set.
    row_stride_ = cols + kCacheLine / float_bytes(type_);
    staged_.resize(rows * row_stride_ * float_bytes(type_));
    with_float_type(type_, [&](auto type) {
      using T = decltype(type);
      const T* from = reinterpret_cast<const T*>(origin_);
      T* to = reinterpret_cast<T*>(staged_.data());
      const int64_t down = in.row_stride, along = in.col_stride, pitch = row_stride_;
      for (int64_t first = 0; first < rows; first += kTransposedRows)
        for (int64_t col = 0; col < cols; ++col) {
          __builtin_prefetch(from + first * down + (col + 16) * along);
          for (int64_t row = first; row < min(first + kTransposedRows, rows); ++row)
            to[row * pitch + col] = from[row * down + col * along];
        }
    });
    origin_ = staged_.data();
  }

  // Calls `body(row, first column, count, values)` for pieces that cover `part` of the tile.
  template <class Body>
  ONEDNN_OPS_INLINE void for_each_piece(const Tile& part, Body body) {
    for (int64_t row = part.rows.begin; row < part.rows.end; ++row)
      for (int64_t col = part.cols.begin; col < part.cols.end; col += kPiece) {
        const int count = min<int64_t>(kPiece, part.cols.end - col);
        body(row, col, count, widened(row, col, count));
      }
  }

 private:
  [[gnu::noinline]] const float* widened(int64_t row, int64_t col, int count) {
    const int64_t offset = (row - tile_.rows.begin) * row_stride_ + col - tile_.cols.begin;
    const char* const start = origin_ + offset * float_bytes(type_);
    if (start == held_ && count == held_count_) return values_;
    // The hardware stops fetching ahead at the end of each page.
    for (int byte = 0; byte < count * float_bytes(type_); byte += kCacheLine)
      __builtin_prefetch(start + 2 * kPiece * float_bytes(type_) + byte);
    held_ = start, held_count_ = count;
    with_float_type(type_, [&](auto type) {
      const auto* from = reinterpret_cast<const decltype(type)*>(start);
      for (int i = 0; i < count; i += kLanes) store(values_ + i, load(from + i, count - i));
    });
    return values_;
  }

  int32_t type_;
  Tile tile_;
  const char *origin_, *held_ = nullptr;
  int held_count_ = 0;
  int64_t row_stride_;
  std::vector<char> staged_;
  alignas(kCacheLine) float values_[kPiece];
};

// Cuts a piece at the blocks' edges, and calls `body(block along the row, first, count)`.
// The usual widths are compile-time constants, since a loop that short is otherwise all overhead.
template <class Body>
ONEDNN_OPS_INLINE void for_each_segment(int64_t width, int64_t col, int count, Body body) {
  auto [block, inside] = divide(col, width);
  int first = 0;
  if (inside == 0 && width == 32)
    for (; first + 32 <= count; first += 32)
      body(block++, first, std::integral_constant<int, 32>{});
  if (inside == 0 && width == 16)
    for (; first + 16 <= count; first += 16)
      body(block++, first, std::integral_constant<int, 16>{});
  for (int length; first < count; first += length, inside = 0) {
    length = min<int64_t>(count - first, width - inside);
    body(block++, first, length);
  }
}

// Widens the range of each block that `part` meets. `ranges` starts at a row's `first_block`.
void measure(const Quantize& p, Source& source, const Tile& part, int64_t first_block,
             Range* ranges) {
  with_measure(p, [&](auto recipe) {
    source.for_each_piece(part, [&](int64_t, int64_t col, int count, const float* values) {
      for_each_segment(p.block_cols, col, count,
                       [&](int64_t block, int first, auto length) ONEDNN_OPS_INLINE_LAMBDA {
                         Range range;
                         const float* const segment = values + first;
                         const int end = length;
#pragma GCC unroll 1
                         for (int i = 0; i < end; ++i) recipe.include(range, segment[i]);
                         ranges[block - first_block].merge(range);
                       });
    });
  });
}

// `p` is a copy, which no store can alias.
void store_scales(const Quantize p, int64_t group, int64_t first_block, const Range* ranges,
                  int count) {
  with_any_recipe(p, group, [&](auto recipe) ONEDNN_OPS_INLINE_LAMBDA {
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < count; ++i)
      store_scale(p, first_block + i, recipe.scale({ranges[i].above, ranges[i].below}));
  });
}

template <int Bits>
[[gnu::noinline]] void pack(const uint32_t* __restrict codes, int count, uint8_t* __restrict to) {
  for (int i = 0; i < count * Bits / 8; ++i)
    to[i] = Bits == 8 ? codes[i] : codes[2 * i] | codes[2 * i + 1] << 4;
  if (count * Bits % 8) to[count / 2] = codes[count - 1];
}

// Encodes with the scales already stored. `part` starts at a whole byte.
void encode(const Quantize& p, Source& source, const Tile& part) {
  with_recipe(p, part.group, [&](auto recipe) {
    source.for_each_piece(part, [&](int64_t row, int64_t col, int count, const float* values) {
      alignas(kCacheLine) uint32_t codes[kPiece];
      const int64_t first_block = (part.group * p.row_blocks + row / p.block_rows) * p.col_blocks;
      for_each_segment(p.block_cols, col, count,
                       [&](int64_t block, int first, auto length) ONEDNN_OPS_INLINE_LAMBDA {
                         const auto encoder = recipe.encoder(
                             load_scale<ScaleOf<decltype(recipe)>>(p, first_block + block));
                         const int end = length;
                         ONEDNN_OPS_EACH_LANE
                         for (int i = 0; i < end; ++i)
                           codes[first + i] = encoder(values[first + i]);
                       });
      pack<decltype(recipe)::kBits>(codes, count, data_at(p, part.group, row, col));
    });
  });
}

// Tiles that hold whole blocks and bytes, each large enough for one task.
Tiling tasks_of(const Quantize& p, const Tile& whole, int64_t unit_rows, int64_t unit_cols) {
  const int64_t min_rows = p.in.col_stride == 1 ? 1 : kTransposedRows, work = kSerialWork / 2;
  const int64_t rows = ceil_div(min(min_rows, max<int64_t>(p.rows, 1)), unit_rows) * unit_rows;
  const int64_t width = max<int64_t>(Tiling::length(whole.cols), 1);
  const int64_t cols = ceil_div(min(ceil_div(work, rows), width), unit_cols) * unit_cols;
  return {whole, ceil_div(work, rows * min(cols, width)) * rows, cols};
}

Tile first_matrix(const Quantize& p) { return {0, {0, p.rows}, {0, p.cols}}; }

// A strip is a row of neighbouring blocks that fills a piece, or else one block; it always covers
// whole bytes.
void quantize_in_strips(const Quantize& p, int threads) {
  int64_t strip_blocks = max<int64_t>(kPiece / p.block_cols, 1);
  if (is_packed(p) && p.block_cols % 2) strip_blocks += strip_blocks % 2;
  const int64_t strip_cols = strip_blocks * p.block_cols;
  const Tiling tasks = tasks_of(p, first_matrix(p), p.block_rows, strip_cols);

  run_tasks(threads, p.groups * tasks.per_group(), [&](int64_t task) {
    const Tile tile = tasks[task];
    Source source(p.in, tile);
    Range ranges[kPiece];
    const int64_t first_down = tile.rows.begin / p.block_rows;
    const int64_t first_across = tile.cols.begin / p.block_cols;
    // An empty matrix that has a scale has one empty strip.
    const int64_t downs = max<int64_t>(ceil_div(Tiling::length(tile.rows), p.block_rows), 1);
    const int64_t strips = max<int64_t>(ceil_div(Tiling::length(tile.cols), strip_cols), 1);
    for (int64_t down = 0; down < downs; ++down)
      for (int64_t along = 0; along < strips; ++along) {
        const Tile strip{tile.group, Tiling::part(tile.rows, down, p.block_rows),
                         Tiling::part(tile.cols, along, strip_cols)};
        const int64_t across = first_across + along * strip_blocks;
        const int64_t block_row = tile.group * p.row_blocks + first_down + down;
        const int count = min(strip_blocks, p.col_blocks - across);
        std::fill_n(ranges, count, Range{});
        measure(p, source, strip, across, ranges);
        store_scales(p, tile.group, block_row * p.col_blocks + across, ranges, count);
        if (p.format != kFormatNone) encode(p, source, strip);
      }
  });
}

// For a few large blocks: all threads measure each, and then all encode.
void quantize_in_parts(const Quantize& p, int threads) {
  const Tiling blocks{first_matrix(p), p.block_rows, p.block_cols};
  std::vector<Range> ranges(block_count(p) * p.parts);
  run_tasks(threads, ranges.size(), [&](int64_t task) {
    const auto [block, part] = divide<int64_t>(task, p.parts);
    const Tiling tiles = tasks_of(p, blocks[block], 1, kPiece);
    const int64_t count = tiles.per_group();
    Range range;
    for (int64_t index = count * part / p.parts; index < count * (part + 1) / p.parts; ++index) {
      Source source(p.in, tiles[index]);
      measure(p, source, tiles[index], block % p.col_blocks, &range);
    }
    ranges[task] = range;
  });
  for (int64_t block = 0; block < block_count(p); ++block) {
    Range range;
    for (int part = 0; part < p.parts; ++part) range.merge(ranges[block * p.parts + part]);
    store_scales(p, blocks[block].group, block, &range, 1);
  }
  if (p.format == kFormatNone) return;

  const Tiling tasks = tasks_of(p, first_matrix(p), 1, kPiece);
  run_tasks(threads, p.groups * tasks.per_group(), [&](int64_t task) {
    Source source(p.in, tasks[task]);
    encode(p, source, tasks[task]);
  });
}

}  // namespace

void run(const Quantize& given, int threads) {
  const Quantize p = with_rows_joined(given);
  if (p.data) prefer_huge_pages(p.data, data_at(p, p.groups, 0, 0) - p.data);
  if (p.parts > 1)
    quantize_in_parts(p, threads);
  else
    quantize_in_strips(p, threads);
}

}  // namespace onednn_ops::cpu
