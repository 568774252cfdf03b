// Launches the Hopper engine: which problems it takes, its tile shapes, and its tensor maps.
#pragma once
#include <cstdlib>
#include <limits>

#include "common/epilogue.hpp"
#include "sycl/launch.hpp"

namespace onednn_ops::gpu::hopper {

// Everything in local memory is lines of 64 16-bit elements, the width of the 128-byte swizzle.
inline constexpr int kLine = 64, kLineBytes = 128;
inline constexpr int kWarpGroup = 128, kWarpGroupRows = 64, kWarpRows = 16;

// One consumer warp group multiplies each 64 rows of a tile, and one more warp group feeds them.
// A tile of fewer rows is still multiplied as 64: the rest are whatever follows in local memory.
template <int Rows, int Cols, int Stages, int PerComputeUnit>
struct Shape {
  static constexpr int kRows = Rows, kCols = Cols, kStages = Stages;
  static constexpr int kPerComputeUnit = PerComputeUnit;
  static constexpr int kConsumers = ceil_div(Rows, kWarpGroupRows),
                       kConsumerRows = Rows / kConsumers;
  static constexpr int kWorkItems = (kConsumers + 1) * kWarpGroup;
  static constexpr Tiling<int32_t> kTiling{kRows, kCols};

  // Local memory: the ring of stages, a buffer for each consumer warp's results, and then the
  // barriers and tile descriptions. The last KiB is slack for aligning it all to the swizzle.
  static constexpr int kABytes = kRows * kLineBytes, kStageBytes = kABytes + kCols * kLineBytes;
  static constexpr int kWarpBufferBytes = kWarpRows * kLine * sizeof(float);
  static constexpr int kBuffersAt = kStages * kStageBytes;
  static constexpr int kControlAt = kBuffersAt + kRows / kWarpRows * kWarpBufferBytes;
  static constexpr int kScratchBytes = kControlAt + 2048;
  static_assert((kScratchBytes + 1024) * kPerComputeUnit <= 228 * 1024);
};
using Large = Shape<128, 256, 4, 1>;
using Decode = Shape<16, 64, 10, 2>;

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
};

template <class S, int32_t Type, bool ADenseK, bool BDenseK>
struct ProductKernel;

// A matrix as TMA sees it: lines of dense elements.
struct Lines {
  Matrix matrix;
  int64_t length, count, pitch;
  bool dense, ragged;

  static Lines of(const Matrix& matrix, int64_t rows, int64_t cols, bool ragged_rows,
                  bool ragged_cols) {
    if (matrix.col_stride == 1) return {matrix, cols, rows, matrix.row_stride, true, ragged_cols};
    return {matrix, rows, cols, matrix.col_stride, matrix.row_stride == 1, ragged_rows};
  }

  // A box must start at a multiple of 16 bytes, which a group within a line may not.
  bool movable() const {
    constexpr int64_t kStrideLimit = int64_t{1} << 39;
    const auto fits = [](int64_t stride) { return stride % 8 == 0 && stride < kStrideLimit; };
    return dense && !ragged && pitch > 0 && fits(pitch) && fits(matrix.group_stride) &&
           reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0;
  }

  // The map describes only memory that exists. A box that overhangs the tensor can fault if the
  // map claims more, even where no element of the box lies there.
  TensorMapSpec spec(int64_t groups, uint32_t box_lines) const {
    const uint64_t width = length, height = count, pitch_bytes = 2 * pitch;
    const bool stacked = matrix.group_stride != 0;
    return {matrix.data,
            {width, height, stacked ? uint64_t(groups) : 1},
            {pitch_bytes, stacked ? uint64_t(2 * matrix.group_stride) : pitch_bytes},
            box_lines};
  }
};

inline Lines a_lines(const Product& p) {
  return Lines::of(p.a, p.m, p.k, p.ragged == kRaggedRows, p.ragged == kRaggedDepth);
}
inline Lines b_lines(const Product& p) {
  return Lines::of(p.b, p.k, p.n, p.ragged == kRaggedDepth, false);
}

inline bool supports(const Product& p) {
  // Half the range, so that stepping past an end cannot overflow.
  constexpr int64_t kLimit = std::numeric_limits<int32_t>::max() / 2;
  const int64_t largest =
      greater(greater(greater(p.m, p.n), greater(p.k, p.groups.count)), Decode::kTiling.most(p));
  return p.a.type == p.b.type && p.a.type != kFloat32 && p.k > 0 && p.groups.count > 0 &&
         largest < kLimit && a_lines(p).movable() && b_lines(p).movable();
}

template <class S, int32_t Type, bool ADenseK, bool BDenseK, class Launcher>
void launch(Launcher& launcher, const Product& p, int32_t* tile_counter) {
  const Lines a = a_lines(p), b = b_lines(p);
  const Lines out = Lines::of(p.out, p.m, p.n, p.ragged == kRaggedRows, false);
  Params params{};
  params.p = p;
  // A band's rows of a should stay in the L2 cache while b streams past.
  params.band = p.ragged != kRaggedDepth && p.k > 4096 ? 8 : 16;
  if (std::getenv("BAND")) params.band = std::atoi(std::getenv("BAND"));
  params.plain_store = !has_epilogue(p) && p.out.type == Type && out.movable();
  launcher.encode(params.a_map, a.spec(p.groups.count, S::kConsumerRows));
  launcher.encode(params.b_map, b.spec(p.groups.count, BDenseK ? S::kCols : kLine));
  if (params.plain_store) launcher.encode(params.out_map, out.spec(p.groups.count, kWarpRows));

  const int64_t tiles = S::kTiling.most(p);
  const int work_groups = resident_groups(launcher, tiles, S::kPerComputeUnit);
  // Claiming tiles costs a launch, which only a long product earns back.
  if (tile_counter && S::kPerComputeUnit == 1 && tiles > 4 * work_groups) {
    launcher.zero(tile_counter);
    params.tile_counter = tile_counter;
  }
  launcher.template launch<ProductKernel<S, Type, ADenseK, BDenseK>>(
      params, {work_groups, S::kWorkItems, S::kScratchBytes});
}

template <int32_t Type, class Launcher>
const char* plan_for_type(Launcher& launcher, const Product& p, int32_t* tile_counter) {
  const bool a_dense_k = p.a.col_stride == 1, b_dense_k = p.b.col_stride != 1;
  if (a_dense_k && typical_rows(p) <= Decode::kRows / 2) {
    (b_dense_k ? launch<Decode, Type, true, true, Launcher>
               : launch<Decode, Type, true, false, Launcher>)(launcher, p, tile_counter);
    return "hopper:decode";
  }
  (a_dense_k   ? b_dense_k ? launch<Large, Type, true, true, Launcher>
                           : launch<Large, Type, true, false, Launcher>
   : b_dense_k ? launch<Large, Type, false, true, Launcher>
               : launch<Large, Type, false, false, Launcher>)(launcher, p, tile_counter);
  return "hopper:large";
}

template <class Launcher>
const char* plan(Launcher& launcher, const Product& p, int32_t* tile_counter) {
  return p.a.type == kBFloat16 ? plan_for_type<kBFloat16>(launcher, p, tile_counter)
                               : plan_for_type<kFloat16>(launcher, p, tile_counter);
}

}  // namespace onednn_ops::gpu::hopper
