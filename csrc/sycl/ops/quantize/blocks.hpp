// Quantizes any problem. A team reads its block, or its part of one, to measure it, and again from
// the cache to encode it.
#pragma once
#include <tuple>

#include "common/tiles.hpp"
#include "sycl/attributes.hpp"
#include "sycl/ops/quantize/vectors.hpp"

namespace onednn_ops::gpu {

struct QuantizeBlocksKernel {
  using S = QuantizeShape;
  using L = QuantizeLaunch;
  QuantizeLaunch launch;

  // A block, and those of its vectors that one work-item takes.
  struct Share {
    int64_t block, group, row, col, cols, vectors_per_row;
    Span<int64_t> vectors;
  };

  ONEDNN_OPS_WORK_GROUPS(S::kWorkItems, S::kBlocksGroups)
  void operator()(sycl::nd_item<1> item) const {
    const Quantize& p = launch.p;
    const int id = item.get_local_id(0), team = 1 << launch.team_bits, lane = id & (team - 1);
    const int teams = S::kWorkItems >> launch.team_bits;
    const int64_t parts = launch.steps == L::kScale ? 1 : p.parts, units = block_count(p) * parts;
    Range* const partial = reinterpret_cast<Range*>(p.ranges);

    for (int64_t first = item.get_group(0) * teams; first < units;
         first += item.get_group_range(0) * teams) {
      // A team past the end measures the last unit again, to keep step with the others.
      const int64_t unit = first + (id >> launch.team_bits);
      const Share share = share_of(min(unit, units - 1), parts, lane);

      Range range[1];
      if (launch.steps & L::kMeasure) {
        for_each_vector(share,
                        [&](int64_t, int64_t, int, const VectorValues& values)
                            ONEDNN_OPS_INLINE_LAMBDA { measure_vector(p, values, range[0]); });
      } else if (launch.steps & L::kScale) {
        for (int part = lane; part < p.parts; part += team)
          range[0].merge(partial[share.block * p.parts + part]);
      }
      merge_in_teams(item, team, range);
      if (unit >= units) continue;
      if (launch.steps == L::kMeasure) {
        if (lane == 0) partial[unit] = range[0];
        continue;
      }

      std::tuple<E8M0, Float8E4M3, float, Int4Recipe::Scale, UInt8Recipe::Scale> scales;
      with_any_recipe(p, share.group, [&](auto recipe) ONEDNN_OPS_INLINE_LAMBDA {
        using Scale = ScaleOf<decltype(recipe)>;
        if (launch.steps & L::kScale) {
          std::get<Scale>(scales) = recipe.scale(range[0]);
          if (lane == 0) store_scale(p, share.block, std::get<Scale>(scales));
        } else {
          std::get<Scale>(scales) = load_scale<Scale>(p, share.block);
        }
      });
      if (!(launch.steps & L::kEncode)) continue;

      for_each_vector(share, [&](int64_t row, int64_t col, int count,
                                 const VectorValues& values) ONEDNN_OPS_INLINE_LAMBDA {
        Vector<uint32_t, 4> words{};
        with_recipe(p, share.group, [&](auto recipe) ONEDNN_OPS_INLINE_LAMBDA {
          const auto encoder = recipe.encoder(std::get<ScaleOf<decltype(recipe)>>(scales));
          const auto encoded = encode_vector<recipe.kBits>(encoder, values);
#pragma unroll
          for (int i = 0; i < recipe.kBits / 2; ++i) words.elements[i] = encoded.elements[i];
        });
        store_codes(words, count * (is_packed(p) ? 4 : 8), data_at(p, share.group, row, col));
      });
    }
  }

  ONEDNN_OPS_INLINE Share share_of(int64_t unit, int64_t parts, int lane) const {
    const Quantize& p = launch.p;
    const auto [index, part] = parts > 1 ? divide(unit, parts) : Division<int64_t>{unit, 0};
    const auto [group, in_group] = split_index(index, p.row_blocks * p.col_blocks);
    const auto [slow, fast] =
        split_index(in_group, launch.rows_first ? p.row_blocks : p.col_blocks);
    const int64_t down = launch.rows_first ? fast : slow, across = launch.rows_first ? slow : fast;
    const int64_t row = down * p.block_rows, col = across * p.block_cols;
    const int64_t cols = min(p.block_cols, p.cols - col),
                  vectors_per_row = ceil_div(cols, S::kVector);
    const int64_t vectors = min(p.block_rows, p.rows - row) * vectors_per_row;
    const int64_t length = parts > 1 ? divide(vectors + parts - 1, parts).quotient : vectors;
    return {(group * p.row_blocks + down) * p.col_blocks + across,
            group,
            row,
            col,
            cols,
            vectors_per_row,
            {part * length + lane, min(vectors, (part + 1) * length)}};
  }

  // Calls `body(row, first column, count, values)`. Values from `count` on are zero.
  template <class Body>
  ONEDNN_OPS_INLINE void for_each_vector(const Share& share, Body body) const {
    const Matrix& in = launch.p.in;
#pragma nounroll
    for (int64_t vector = share.vectors.begin; vector < share.vectors.end;
         vector += 1 << launch.team_bits) {
      const auto [down, across] = split_index(vector, share.vectors_per_row);
      const int64_t row = share.row + down, col = share.col + across * S::kVector;
      const int count = min<int64_t>(share.cols - across * S::kVector, S::kVector);
      VectorValues values;
      with_float_type(in.type, [&](auto type) ONEDNN_OPS_INLINE_LAMBDA {
        using T = decltype(type);
        const T* from = static_cast<const T*>(in.data) + offset_of(in, share.group, row, col);
        VectorWords<T> words;
        if (count == S::kVector && in.col_stride == 1 && words.fits(from))
          return words.read(from), words.widen_to(values);
        // Stepping the pointer keeps sixteen multiples of the stride out of the registers.
#pragma unroll
        for (int i = 0; i < S::kVector; ++i, from += in.col_stride)
          values[i] = i < count ? widen(*from) : 0.f;
      });
      body(row, col, count, values);
    }
  }

  // Stores the first `bits` of the words. The rest of their last byte is zero.
  ONEDNN_OPS_INLINE static void store_codes(const Vector<uint32_t, 4>& words, int bits,
                                            uint8_t* to) {
    const Vector<uint32_t, 2> half{{words.elements[0], words.elements[1]}};
    if (bits == 128 && words.fits(to)) return words.write(to);
    if (bits == 64 && half.fits(to)) return half.write(to);
#pragma unroll
    for (int i = 0; i < 16; ++i)
      if (8 * i < bits)
        to[i] = words.elements[i / 4] >> i % 4 * 8 & (8 * i + 4 < bits ? 0xff : 0xf);
  }
};

}  // namespace onednn_ops::gpu
