// How a GEMM is cut into tiles. The CPU threads and every SYCL engine walk this order.
#pragma once
#include "common/base.hpp"

namespace onednn_ops {

// A group's share of the ragged dimension.
template <class Index>
struct Span {
  Index begin, end;
};

// out[row : row + rows, col : col + cols] of one group, summed over k in [k, k + k_size).
// The rows past the last group are padding: they come as one more group, of k_size 0.
template <class Index>
struct Tile {
  Index group, row, col, k, k_size;
  int32_t rows, cols;
  bool padding;
};

ONEDNN_OPS_INLINE int64_t load_index(const void* data, int32_t type, int64_t offset) {
  return type == kInt32 ? static_cast<const int32_t*>(data)[offset]
                        : static_cast<const int64_t*>(data)[offset];
}

// The end that is stored for a group, cut to [0, size]. It may be below an earlier group's.
ONEDNN_OPS_INLINE int64_t stored_end(const Groups& groups, int64_t group, int64_t size) {
  if (group >= groups.count) return size;
  return clamp<int64_t>(
      groups.ends ? load_index(groups.ends, groups.type, group) : (group + 1) * groups.step, 0,
      size);
}

// The row of `a` that a row of the GEMM is made from.
ONEDNN_OPS_INLINE int64_t row_of_a(const Gemm& p, int64_t row) {
  return p.a_rows ? p.a_rows[row] : row;
}

// With a gate in halves, tiles cover only the first half of b's columns, and each takes two passes:
// one for the gate, and one for the linear term.
ONEDNN_OPS_INLINE int64_t tiled_cols(const Gemm& p) {
  return p.n >> (p.gate.layout == kGateHalves);
}

// Calls `body(pass)`: for the tile, and then for its twin in b's second half, if there is one.
// One work-item finishes the same place in both, so the first can leave its sums in `out`.
template <class Index, class Body>
ONEDNN_OPS_INLINE void for_each_pass(const Gemm& p, Tile<Index> tile, Body body,
                                     bool both_at_once = false) {
#pragma GCC unroll 1
  do {
    body(tile);
    tile.col += tiled_cols(p);
  } while (tile.col < p.n && !both_at_once);
}

ONEDNN_OPS_INLINE int64_t ragged_size(const Gemm& p) { return p.ragged == kRaggedRows ? p.m : p.k; }

ONEDNN_OPS_INLINE int64_t groups_with_padding(const Gemm& p) {
  return p.groups.count + (p.ragged == kRaggedRows);
}

template <class Index>
struct Tiling {
  int32_t rows, cols;
  // About this many tile rows are walked together, so that neighbours in time share operands in the
  // cache.
  Index band = 16;

  ONEDNN_OPS_INLINE Span<Index> row_span(const Gemm& p, Span<Index> span) const {
    return p.ragged == kRaggedRows ? span : Span<Index>{0, Index(p.m)};
  }

  ONEDNN_OPS_INLINE Index count(const Gemm& p, Span<Index> span) const {
    const Span<Index> all = row_span(p, span);
    return ceil_div(all.end - all.begin, rows) * ceil_div(Index(tiled_cols(p)), cols);
  }

  // Tile `index` of the count(p, span) that a group has.
  ONEDNN_OPS_INLINE Tile<Index> tile(const Gemm& p, Index group, Span<Index> span,
                                     Index index) const {
    const Span<Index> all = row_span(p, span);
    const Index width = tiled_cols(p);
    Index tile_row = 0, tile_col = index;
    if (all.end - all.begin > rows) {  // a GPU's division takes 30 instructions
      const Index tile_rows = ceil_div(all.end - all.begin, rows);
      const Index bands = max<Index>((tile_rows + band / 2) / band, 1);
      Index full = tile_rows;
      Division<Index> in_band{0, index};
      if (bands > 1) {
        full = divide<Index>(tile_rows + bands - 1, bands).quotient;
        in_band = divide<Index>(index, full * ceil_div(width, cols));
      }
      const Index first = in_band.quotient * full;
      const Division<Index> in_column = divide(in_band.remainder, min(full, tile_rows - first));
      tile_row = first + in_column.remainder, tile_col = in_column.quotient;
    }
    const Span<Index> sum = p.ragged == kRaggedK ? span : Span<Index>{0, Index(p.k)};

    Tile<Index> tile;
    tile.padding = group == p.groups.count;
    tile.group = tile.padding ? 0 : group;
    tile.row = all.begin + tile_row * rows;
    tile.col = tile_col * cols;
    tile.rows = min<Index>(rows, all.end - tile.row);
    tile.cols = min<Index>(cols, width - tile.col);
    tile.k = sum.begin;
    tile.k_size = tile.padding ? 0 : sum.end - sum.begin;
    return tile;
  }

  // No routing gives more tiles than this.
  int64_t max_tiles(const Gemm& p) const {
    const int64_t even = ceil_div(p.m, rows);
    const int64_t row_tiles =
        p.ragged == kRaggedRows ? min(p.m, even + p.groups.count) : even * p.groups.count;
    return row_tiles * ceil_div(tiled_cols(p), cols);
  }
};

// The mean rows of a group, which the host knows without reading the offsets.
inline int64_t typical_rows(const Gemm& p) {
  return p.ragged == kRaggedRows ? ceil_div(p.m, max<int64_t>(p.groups.count, 1)) : p.m;
}

// Where the groups divide k, a tile costs as much as its group is long. Those of this length or
// more go first, so that short ones end the launch.
inline int64_t least_long_group(const Gemm& p) {
  return max<int64_t>(p.k / p.groups.count * 5 / 4, 256);
}

}  // namespace onednn_ops
