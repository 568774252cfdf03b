// Launches the Hopper engine: which problems it takes, in which shape, and its tensor maps.
#pragma once
#include "sycl/gemm/common/activations.hpp"
#include "sycl/gemm/common/operands.hpp"
#include "sycl/gemm/hopper/shapes.hpp"
#include "sycl/launch/grid.hpp"

namespace onednn_ops::gpu::hopper {

template <class S, int32_t Type, bool ADenseK, bool BDenseK>
struct GemmKernel;
struct ZeroKernel;

// A box must start at a multiple of 16 bytes.
inline bool movable(const Lines& lines) {
  constexpr int64_t kStrideLimit = int64_t{1} << 40;
  return lines.aligned(16, 16) && lines.pitch_bytes < kStrideLimit &&
         lines.group_bytes < kStrideLimit;
}

// The map describes only memory that exists. A box that overhangs the tensor can fault if the map
// claims more, even where no element of the box lies there.
inline TensorMapSpec map_of(const Lines& lines, int64_t groups, uint32_t box_lines) {
  const bool stacked = lines.group_bytes != 0;
  return {lines.data,
          {uint64_t(lines.length), uint64_t(lines.count), uint64_t(stacked ? groups : 1)},
          {uint64_t(lines.pitch_bytes), uint64_t(stacked ? lines.group_bytes : lines.pitch_bytes)},
          2,
          kLineBytes,
          box_lines};
}

inline bool supports(const Gemm& p) {
  const bool gathers = a_is_dense_k(p) && p.k % 8 == 0;  // in whole copies of 16 bytes
  return suits_matrix_hardware(p, Decode::kTiling) && movable(a_lines(p)) && movable(b_lines(p)) &&
         (gathers || !p.a_rows);
}

template <class S>
bool fuses(const Gemm& p) {
  const bool gated = p.gate.layout != kGateNone;
  const auto in_whole_vectors = [&](const Matrix& matrix) {
    return matrix.type == p.a.type && matrix.col_stride == 1 &&
           Lines::of(matrix, p.m, p.n, false, false).aligned(16, 16);
  };
  return a_is_dense_k(p) && (S::kPieces > 1 || !gated) && p.n % (gated ? 16 : 8) == 0 &&
         in_whole_vectors(p.out) &&
         (!p.pre_activation.data || in_whole_vectors(p.pre_activation)) && p.bias.row_stride == 0 &&
         (!p.residual.data || in_whole_vectors(p.residual)) &&
         FusedActivations::has(p.activation.algorithm);
}

template <class S>
bool is_paired(const Gemm& p) {
  return fuses<S>(p) && p.gate.layout == kGateHalves;
}

// Multicasting a to a cluster of two gains up to a tenth for large k and tall groups. Elsewhere, or
// where one member has fewer columns, they lose as much by waiting for each other.
inline bool suits_wide(const Gemm& p) {
  return p.ragged == kRaggedRows && !p.a_rows && p.k >= 2048 && typical_rows(p) >= 256 &&
         tiled_cols(p) % (Wide::kCluster * Wide::kCols >> is_paired<Wide>(p)) == 0;
}

// Programmatic dependent launch: a GEMM releases the next kernel only after all earlier ones have
// ended, so that kernel may read anything but this GEMM's result at once.
template <class Launcher>
bool may_start_early(const Launcher& launcher, const Gemm& p) {
  return launcher.lone_result == p.a.data && !p.a_rows;
}

template <class Launcher>
void note_launched(Launcher& launcher, const Gemm& p) {
  if (!p.pre_activation.data && !p.out_scales.data) launcher.lone_result = p.out.data;
}

// Fills in the rest of `params`, which already says how b is loaded and the result stored.
template <class S, class Kernel, class Launcher>
void launch_tiles(Launcher& launcher, Params& params) {
  const Gemm& p = params.p;
  // A band's rows of a should stay in the L2 cache while b streams past.
  params.band = (p.ragged != kRaggedK && p.k > 4096 ? 1024 : 2048) / max(S::kRows, 128);
  if (!p.a_rows) launcher.encode(params.a_map, map_of(a_lines(p), p.groups.count, S::kBoxRows));

  const int64_t tiles = Tiling<int32_t>{S::kRows, S::kCols >> params.paired}.max_tiles(p);
  const int work_groups =
      resident_groups(launcher, tiles, S::kPerComputeUnit) / S::kCluster * S::kCluster;
  // Claiming tiles costs a launch, which only a long GEMM earns back, or one of unequal tiles.
  const bool unequal = p.ragged == kRaggedK && p.groups.count > 1;
  if (p.tile_counter && S::kRows >= 128 && tiles > (unequal ? 2 : 4) * work_groups) {
    launcher.template launch<ZeroKernel>(p.tile_counter, {1, 1});
    params.tile_counter = p.tile_counter;
  }
  if (unequal) {
    params.long_from = least_long_group(p);
    const int64_t k_per_compute_unit = p.k * (tiles / p.groups.count) / launcher.compute_units();
    params.halved_from = min<int64_t>(2 * k_per_compute_unit, INT32_MAX);
  }
  params.starts_early = may_start_early(launcher, p);
  launcher.template launch<Kernel>(params,
                                   {work_groups, S::kWorkItems, S::kScratchBytes, S::kCluster});
  note_launched(launcher, p);
}

template <class S, int32_t Type, bool ADenseK, bool BDenseK, class Launcher>
void launch(Launcher& launcher, const Gemm& p) {
  Params params{};
  params.p = p;
  params.plain_store = is_only_rounded(p) && movable(out_lines(p));
  params.fused_store = fuses<S>(p);
  params.paired = is_paired<S>(p);
  launcher.encode(params.b_map, map_of(b_lines(p), p.groups.count, kLine));
  if (params.plain_store)
    launcher.encode(params.out_map, map_of(out_lines(p), p.groups.count, kWarpRows));
  launch_tiles<S, GemmKernel<S, Type, ADenseK, BDenseK>>(launcher, params);
}

// Smaller tiles load more for each FLOP, but may keep more SMs busy. This estimates the busiest
// SM's time from the cycles that 64 of k take.
template <class S>
int64_t cycles(const Gemm& p, int compute_units, int for_each_layer) {
  return ceil_div(S::kTiling.max_tiles(p), compute_units) * for_each_layer;
}

template <int32_t Type, bool ADenseK, bool BDenseK, class Launcher>
const char* dispatch_for(Launcher& launcher, const Gemm& p, int32_t asked) {
  const auto run = [&](auto shape, const char* name) {
    launch<decltype(shape), Type, ADenseK, BDenseK>(launcher, p);
    return name;
  };
  if constexpr (ADenseK) {
    const bool dense = p.ragged == kRaggedNone, by_cost = dense && asked == kShapeAuto;
    const int32_t shape = wanted_shape(p, asked, dense ? Decode::kRows : Decode::kRows / 2, 0);
    if (shape == kShapeDecode) return run(Decode{}, "hopper:decode");
    const int units = launcher.compute_units();
    const int64_t large = cycles<Large>(p, units, 1024), medium = cycles<Medium>(p, units, 600);
    const int64_t narrow = cycles<Narrow>(p, units, 430), small = cycles<Small>(p, units, 330);
    if (by_cost && min(small, narrow) < min(medium, large))
      return small <= narrow ? run(Small{}, "hopper:small") : run(Narrow{}, "hopper:narrow");
    // An adapter's rank. More of a is in flight, and fewer idle columns are multiplied.
    if (asked == kShapeAuto && p.n <= Narrow::kCols && p.k >= 4 * Narrow::kStep)
      return run(Narrow{}, "hopper:narrow");
    if (shape == kShapeMedium || (by_cost && medium < large)) return run(Medium{}, "hopper:medium");
    if (asked == kShapeAuto && suits_wide(p)) return run(Wide{}, "hopper:wide");
  }
  return run(Large{}, "hopper:large");
}

template <class Launcher>
const char* dispatch(Launcher& launcher, const Gemm& p, int32_t shape) {
  return with_operands(p, [&](auto type, auto a_dense_k, auto b_dense_k) {
    return dispatch_for<type, a_dense_k, b_dense_k>(launcher, p, shape);
  });
}

}  // namespace onednn_ops::gpu::hopper
