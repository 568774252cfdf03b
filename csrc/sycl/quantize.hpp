// The quantize kernels. The format is a run-time value, so that a device compiles each just once.
#pragma once
#include <tuple>

#include "common/access.hpp"
#include "sycl/local_memory.hpp"
#include "sycl/quantize_plan.hpp"

// Left alone, NVIDIA's compiler takes so many registers that too few loads are in flight.
#ifdef __NVPTX__
#define ONEDNN_OPS_QUANTIZE_KERNEL(resident_groups)              \
  [[intel::max_work_group_size(1, 1, QuantizeShape::kWorkItems), \
    intel::min_work_groups_per_cu(resident_groups)]]
#else
#define ONEDNN_OPS_QUANTIZE_KERNEL(resident_groups) \
  [[sycl::reqd_work_group_size(QuantizeShape::kWorkItems)]]
#endif

namespace onednn_ops::gpu {

using RunValues = float[QuantizeShape::kRun];

// A run as words, which the compiler loads four at a time whatever their elements are.
template <class T>
struct RunWords : Run<uint32_t, QuantizeShape::kRun * sizeof(T) / 4> {
  ONEDNN_OPS_INLINE void widen_to(RunValues& values) const {
#pragma unroll
    for (int i = 0; i < QuantizeShape::kRun; ++i) {
      if constexpr (sizeof(T) == 4)
        values[i] = bit_cast<float>(this->elements[i]);
      else
        values[i] = widen(T{uint16_t(this->elements[i / 2] >> i % 2 * 16)});
    }
  }
};

// Of all values, only the two extremes can widen a range. As signed integers the greatest is the
// highest, and as unsigned ones the lowest, which costs less than taking each value's magnitude.
ONEDNN_OPS_INLINE void measure_run(const Quantize& p, const RunValues& values, Range& range) {
  int32_t highest = 0;
  uint32_t lowest = 0;
#pragma unroll
  for (const float value : values) {
    highest = greater(highest, bit_cast<int32_t>(value));
    lowest = greater(lowest, bit_cast<uint32_t>(value));
  }
  const auto with_extremes = [&](auto recipe) ONEDNN_OPS_INLINE_LAMBDA {
    Range wider = range;
    recipe.include(wider, bit_cast<float>(highest));
    recipe.include(wider, bit_cast<float>(lowest));
    return wider;
  };
  const Range wider =
      p.format == kFormatInt4 ? with_extremes(Int4Recipe{}) : with_extremes(SymmetricRecipe{});
  if (p.format != kFormatNone || wider.finite()) {
    range = wider;
    return;
  }
#pragma unroll
  for (const float value : values) TensorScaleRecipe::include(range, value);
}

template <int Bits, class Encoder>
ONEDNN_OPS_INLINE auto encode_run(const Encoder& encode, const RunValues& values) {
  Run<uint32_t, QuantizeShape::kRun * Bits / 32> words;
  constexpr int kPerHalf = 16 / Bits;
#pragma unroll
  for (int word = 0; word < QuantizeShape::kRun * Bits / 32; ++word) {
    // What a code holds above its 16 bits is dropped once for each half of the word.
    uint32_t halves[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kPerHalf; ++i)
      halves[i / kPerHalf] += encode(values[word * 2 * kPerHalf + i]) << i % kPerHalf * Bits;
    words.elements[word] = (halves[0] & 0xffff) | halves[1] << 16;
  }
  return words;
}

// Gives every work-item its team's ranges. The whole work-group must call it.
template <int N>
ONEDNN_OPS_INLINE void merge_in_teams(sycl::nd_item<1> item, int team, Range (&ranges)[N]) {
  const sycl::sub_group lanes = item.get_sub_group();
  const int width = lanes.get_max_local_range()[0];
#pragma nounroll
  for (int step = 1; step < lesser(team, width); step *= 2)
#pragma unroll
    for (Range& range : ranges)
      range.merge({sycl::permute_group_by_xor(lanes, range.above, step),
                   sycl::permute_group_by_xor(lanes, range.below, step)});
  if (team <= width) return;

  auto& shared = local_memory<int32_t[N][2][QuantizeShape::kWorkItems]>(item);
  const int id = item.get_local_id(0), first = id & -team;
#pragma unroll
  for (int i = 0; i < N; ++i)
    shared[i][0][id] = ranges[i].above, shared[i][1][id] = ranges[i].below;
  sycl::group_barrier(item.get_group());
#pragma nounroll
  for (int other = first; other < first + team; other += width)
#pragma unroll
    for (int i = 0; i < N; ++i) ranges[i].merge({shared[i][0][other], shared[i][1][other]});
  sycl::group_barrier(item.get_group());
}

// Most indices are below their divisor, and then cost no division.
ONEDNN_OPS_INLINE Division<int64_t> split_index(int64_t index, int64_t size) {
  return index < size ? Division<int64_t>{0, index} : divide(index, size);
}

// For a problem that suits_dense_kernel. Each element is read once, and stays in a register.
struct QuantizeDenseKernel {
  using S = QuantizeShape;
  QuantizeLaunch launch;

  ONEDNN_OPS_QUANTIZE_KERNEL(S::kDenseGroups) void operator()(sycl::nd_item<1> item) const {
    const Quantize& p = launch.p;
    const int64_t runs_per_group = p.cols >> __builtin_ctz(S::kRun);
    const int64_t runs = p.groups * runs_per_group;
    const int id = item.get_local_id(0), team = 1 << launch.team_bits;
    constexpr int kTile = S::kWorkItems * S::kHeldRuns;

    for (int64_t tile = item.get_group(0) * kTile; tile < runs;
         tile += item.get_group_range(0) * kTile) {
      const int left = lesser<int64_t>(runs - tile, kTile);
      RunValues values[S::kHeldRuns];
      with_float_type(p.in.type, [&](auto type) ONEDNN_OPS_INLINE_LAMBDA {
        using T = decltype(type);
        RunWords<T> words[S::kHeldRuns];
        const T* from = static_cast<const T*>(p.in.data) + tile * S::kRun;
#pragma unroll
        for (int r = 0; r < S::kHeldRuns; ++r)
          words[r].read(from + lesser(r * S::kWorkItems + id, left - 1) * S::kRun);
#pragma unroll
        for (int r = 0; r < S::kHeldRuns; ++r) words[r].widen_to(values[r]);
      });

      Range ranges[S::kHeldRuns];
#pragma unroll
      for (int r = 0; r < S::kHeldRuns; ++r) measure_run(p, values[r], ranges[r]);
      merge_in_teams(item, team, ranges);

#pragma unroll
      for (int r = 0; r < S::kHeldRuns; ++r) {
        if (r * S::kWorkItems + id >= left) break;
        const int64_t run = tile + (r * S::kWorkItems + id);
        const int64_t group = p.tensor_scale ? split_index(run, runs_per_group).quotient : 0;
        with_recipe(p, group, [&](auto recipe) ONEDNN_OPS_INLINE_LAMBDA {
          const auto scale = recipe.scale(ranges[r]);
          if ((id & (team - 1)) == 0) store_scale(p, run >> launch.team_bits, scale);
          const auto words = encode_run<recipe.kBits>(recipe.encoder(scale), values[r]);
          words.write(p.data + run * sizeof(words));
        });
      }
    }
  }
};

// For any problem. A team reads its block, or its part of one, to measure it, and again from the
// cache to encode it.
struct QuantizeBlocksKernel {
  using S = QuantizeShape;
  using L = QuantizeLaunch;
  QuantizeLaunch launch;

  // A block, and those of its runs that one work-item takes.
  struct Share {
    int64_t block, group, row, col, cols, runs_per_row;
    Span<int64_t> runs;
  };

  ONEDNN_OPS_QUANTIZE_KERNEL(S::kBlocksGroups) void operator()(sycl::nd_item<1> item) const {
    const Quantize& p = launch.p;
    const int id = item.get_local_id(0), team = 1 << launch.team_bits, lane = id & (team - 1);
    const int teams = S::kWorkItems >> launch.team_bits;
    const int64_t parts = launch.steps == L::kScale ? 1 : p.parts, units = block_count(p) * parts;
    Range* const partial = reinterpret_cast<Range*>(p.ranges);

    for (int64_t first = item.get_group(0) * teams; first < units;
         first += item.get_group_range(0) * teams) {
      // A team past the end measures the last unit again, to keep step with the others.
      const int64_t unit = first + (id >> launch.team_bits);
      const Share share = share_of(lesser(unit, units - 1), parts, lane);

      Range range[1];
      if (launch.steps & L::kMeasure) {
        for_each_run(share, [&](int64_t, int64_t, int, const RunValues& values)
                                ONEDNN_OPS_INLINE_LAMBDA { measure_run(p, values, range[0]); });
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

      std::tuple<E8M0, Float8E4M3, float, Int4Recipe::Scale> scales;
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

      for_each_run(share, [&](int64_t row, int64_t col, int count,
                              const RunValues& values) ONEDNN_OPS_INLINE_LAMBDA {
        Run<uint32_t, 4> words{};
        with_recipe(p, share.group, [&](auto recipe) ONEDNN_OPS_INLINE_LAMBDA {
          const auto encoder = recipe.encoder(std::get<ScaleOf<decltype(recipe)>>(scales));
          const auto encoded = encode_run<recipe.kBits>(encoder, values);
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
    const int64_t cols = lesser(p.block_cols, p.cols - col), runs_per_row = ceil_div(cols, S::kRun);
    const int64_t runs = lesser(p.block_rows, p.rows - row) * runs_per_row;
    const int64_t length = parts > 1 ? divide(runs + parts - 1, parts).quotient : runs;
    return {(group * p.row_blocks + down) * p.col_blocks + across,
            group,
            row,
            col,
            cols,
            runs_per_row,
            {part * length + lane, lesser(runs, (part + 1) * length)}};
  }

  // Calls `body(row, first column, count, values)`. Values from `count` on are zero.
  template <class Body>
  ONEDNN_OPS_INLINE void for_each_run(const Share& share, Body body) const {
    const Matrix& in = launch.p.in;
#pragma nounroll
    for (int64_t run = share.runs.begin; run < share.runs.end; run += 1 << launch.team_bits) {
      const auto [down, across] = split_index(run, share.runs_per_row);
      const int64_t row = share.row + down, col = share.col + across * S::kRun;
      const int count = lesser<int64_t>(share.cols - across * S::kRun, S::kRun);
      RunValues values;
      with_float_type(in.type, [&](auto type) ONEDNN_OPS_INLINE_LAMBDA {
        using T = decltype(type);
        const T* from = static_cast<const T*>(in.data) + offset_of(in, share.group, row, col);
        RunWords<T> words;
        if (count == S::kRun && in.col_stride == 1 && words.fits(from))
          return words.read(from), words.widen_to(values);
        // Stepping the pointer keeps sixteen multiples of the stride out of the registers.
#pragma unroll
        for (int i = 0; i < S::kRun; ++i, from += in.col_stride)
          values[i] = i < count ? widen(*from) : 0.f;
      });
      body(row, col, count, values);
    }
  }

  // Stores the first `bits` of the words. The rest of their last byte is zero.
  ONEDNN_OPS_INLINE static void store_codes(const Run<uint32_t, 4>& words, int bits, uint8_t* to) {
    const Run<uint32_t, 2> half{{words.elements[0], words.elements[1]}};
    if (bits == 128 && words.fits(to)) return words.write(to);
    if (bits == 64 && half.fits(to)) return half.write(to);
#pragma unroll
    for (int i = 0; i < 16; ++i)
      if (8 * i < bits)
        to[i] = words.elements[i / 4] >> i % 4 * 8 & (8 * i + 4 < bits ? 0xff : 0xf);
  }
};

// Encodes 4-bit elements a byte at a time, each under its own block's stored scale.
struct QuantizeBytesKernel {
  Quantize p;

  [[sycl::reqd_work_group_size(QuantizeShape::kWorkItems)]] void operator()(
      sycl::nd_item<1> item) const {
    const int64_t row_bytes = ceil_div(p.cols, 2);
    for (int64_t byte = item.get_global_id(0); byte < p.groups * p.rows * row_bytes;
         byte += item.get_global_range(0)) {
      const Division<int64_t> in_row = divide(byte, row_bytes);
      const Division<int64_t> in_group = divide(in_row.quotient, p.rows);
      const int64_t group = in_group.quotient, row = in_group.remainder;
      const int64_t block_row = group * p.row_blocks + divide(row, p.block_rows).quotient;
      uint32_t codes = 0;
#pragma nounroll
      for (int64_t col = 2 * in_row.remainder; col < lesser(2 * in_row.remainder + 2, p.cols);
           ++col) {
        const int64_t block = block_row * p.col_blocks + divide(col, p.block_cols).quotient;
        const float value = load_one(p.in, offset_of(p.in, group, row, col));
        with_recipe(p, group, [&](auto recipe) ONEDNN_OPS_INLINE_LAMBDA {
          if constexpr (recipe.kBits == 4) {
            const auto scale = load_scale<ScaleOf<decltype(recipe)>>(p, block);
            codes |= recipe.encoder(scale)(value) << (col & 1) * 4;
          }
        });
      }
      p.data[byte] = codes;
    }
  }
};

}  // namespace onednn_ops::gpu
