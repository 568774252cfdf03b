// Launches the Hopper engine: which problems it takes, its tile shapes, and its tensor maps.
#pragma once
#include "common/epilogue.hpp"
#include "sycl/launch.hpp"
#include "sycl/operands.hpp"

namespace onednn_ops::gpu::hopper {

// Everything in local memory is lines of 64 16-bit elements, the width of the 128-byte swizzle.
inline constexpr int kLine = 64, kLineBytes = 128, kBlockBytes = kLine * kLineBytes;
inline constexpr int kWarpGroup = 128, kWarpGroupRows = 64, kWarpRows = 16;

// One consumer warp group multiplies each 64 rows of a tile, and one more warp group feeds them.
// A tile of fewer rows is still multiplied as 64: the rest are whatever follows in local memory.
// A stage holds `Layers` of kLine of k each. Handing one over takes some 400 cycles, which small
// tiles must spread over more work.
template <int Rows, int Cols, int Layers, int Stages, int PerComputeUnit>
struct Shape {
  static constexpr int kRows = Rows, kCols = Cols, kStages = Stages, kPieces = Cols / kLine;
  static constexpr int kLayers = Layers, kStep = Layers * kLine, kPerComputeUnit = PerComputeUnit;
  static constexpr int kConsumers = ceil_div(Rows, kWarpGroupRows),
                       kConsumerRows = Rows / kConsumers;
  static constexpr int kWorkItems = (kConsumers + 1) * kWarpGroup;
  static constexpr Tiling<int32_t> kTiling{kRows, kCols};

  // Local memory: the ring of stages, a buffer for each consumer warp's results, and then the
  // barriers and tile descriptions. The last KiB is slack for aligning it all to the swizzle.
  static constexpr int kABytes = kRows * kLineBytes, kLayerBytes = kABytes + kCols * kLineBytes;
  static constexpr int kStageBytes = kLayers * kLayerBytes;
  static constexpr int kWarpBufferBytes = kWarpRows * kLine * sizeof(float);
  static constexpr int kBuffersAt = kStages * kStageBytes;
  static constexpr int kControlAt = kBuffersAt + kRows / kWarpRows * kWarpBufferBytes;
  static constexpr int kScratchBytes = kControlAt + 2048;
  static_assert((kScratchBytes + 1024) * kPerComputeUnit <= 228 * 1024);
};
using Large = Shape<128, 256, 1, 4, 1>;
using Medium = Shape<128, 128, 1, 6, 1>;
using Small = Shape<64, 64, 2, 6, 1>;
using Decode = Shape<16, 64, 2, 5, 2>;

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// A 3-D tensor of 16-bit elements that TMA moves in boxes of kLine x box_lines x 1.
struct TensorMapSpec {
  void* data;
  uint64_t sizes[3], stride_bytes[2];
  uint32_t box_lines;
};

struct Params {
  TensorMap a_map, b_map, out_map;  // first, where the kernel finds them by address
  Product p;
  int32_t* tile_counter;
  int32_t band;
  bool plain_store;  // the result is only rounded to the operands' type, and TMA can store it
  bool fused_store;
  bool paired;  // a tile holds its columns of both halves of a gate, and takes one pass
};

template <class S, int32_t Type, bool ADenseK, bool BDenseK>
struct ProductKernel;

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
          box_lines};
}

inline bool supports(const Product& p) {
  // A gathered row's address is a 32-bit row times a 32-bit pitch.
  const bool gathers = a_is_dense_k(p) && a_lines(p).pitch_bytes >> 32 == 0;
  return suits_matrix_hardware(p, Decode::kTiling) && movable(a_lines(p)) && movable(b_lines(p)) &&
         (gathers || !p.a_rows);
}

// The activations of real models. Each of these is unrolled over a piece's sums.
template <int32_t... Algorithms>
struct Activations {
  static bool has(int32_t algorithm) { return ((algorithm == Algorithms) || ...); }

  template <int N>
  ONEDNN_OPS_INLINE static void apply(const Eltwise& activation, float (&values)[N]) {
    ((activation.algorithm == Algorithms ? activate<Algorithms>(activation, values) : void()), ...);
  }
};
using FusedActivations = Activations<kIdentity, kRelu, kSwish, kGeluErf, kGeluTanh>;

template <class S>
bool fuses(const Product& p) {
  const bool gated = p.gate.layout != kGateNone;
  const auto in_whole_runs = [&](const Matrix& matrix) {
    return matrix.type == p.a.type && Lines::of(matrix, p.m, p.n, false, false).aligned(16, 16);
  };
  return a_is_dense_k(p) && (S::kPieces > 1 || !gated) && p.n % (gated ? 16 : 8) == 0 &&
         in_whole_runs(p.out) && (!p.pre_activation.data || in_whole_runs(p.pre_activation)) &&
         p.bias.row_stride == 0 && !p.residual.data &&
         FusedActivations::has(p.activation.algorithm);
}

template <class S, int32_t Type, bool ADenseK, bool BDenseK, class Launcher>
void launch(Launcher& launcher, const Product& p) {
  Params params{};
  params.p = p;
  // A band's rows of a should stay in the L2 cache while b streams past.
  params.band = p.ragged != kRaggedDepth && p.k > 4096 ? 8 : 16;
  params.plain_store = is_only_rounded(p) && movable(out_lines(p));
  params.fused_store = fuses<S>(p);
  params.paired = params.fused_store && p.gate.layout == kGateHalves;
  if (!p.a_rows)
    launcher.encode(params.a_map, map_of(a_lines(p), p.groups.count, S::kConsumerRows));
  launcher.encode(params.b_map, map_of(b_lines(p), p.groups.count, kLine));
  if (params.plain_store)
    launcher.encode(params.out_map, map_of(out_lines(p), p.groups.count, kWarpRows));

  const int64_t tiles = Tiling<int32_t>{S::kRows, S::kCols >> params.paired}.most(p);
  const int work_groups = resident_groups(launcher, tiles, S::kPerComputeUnit);
  // Claiming tiles costs a launch, which only a long product earns back.
  if (p.tile_counter && !p.a_rows && S::kConsumers > 1 && tiles > 4 * work_groups) {
    launcher.zero(p.tile_counter);
    params.tile_counter = p.tile_counter;
  }
  launcher.template launch<ProductKernel<S, Type, ADenseK, BDenseK>>(
      params, {work_groups, S::kWorkItems, S::kScratchBytes});
}

// Smaller tiles need more loads for each sum, but may keep more compute units busy. This is the
// time of the busiest one, from the cycles that a layer takes it.
template <class S>
int64_t cycles(const Product& p, int compute_units, int for_each_layer) {
  return ceil_div(S::kTiling.most(p), compute_units) * for_each_layer;
}

template <int32_t Type, bool ADenseK, bool BDenseK, class Launcher>
const char* plan_for(Launcher& launcher, const Product& p, int32_t asked) {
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
    if (by_cost && cycles<Small>(p, units, 330) < lesser(medium, large))
      return run(Small{}, "hopper:small");
    if (shape == kShapeMedium || (by_cost && medium < large)) return run(Medium{}, "hopper:medium");
  }
  return run(Large{}, "hopper:large");
}

template <class Launcher>
const char* plan(Launcher& launcher, const Product& p, int32_t shape) {
  return with_operands(p, [&](auto type, auto a_dense_k, auto b_dense_k) {
    return plan_for<type, a_dense_k, b_dense_k>(launcher, p, shape);
  });
}

}  // namespace onednn_ops::gpu::hopper
