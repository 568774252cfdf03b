// The Hopper engine's tile shapes, and what its kernels are given.
#pragma once
#include "common/tiles.hpp"

namespace onednn_ops::gpu::hopper {

// 16-bit operands lie in local memory as lines of 64 elements, the width of the 128-byte swizzle.
inline constexpr int kLine = 64, kLineBytes = 128, kBlockBytes = kLine * kLineBytes;
inline constexpr int kWarpGroup = 128, kWarpGroupRows = 64, kWarpRows = 16;

// Local memory holds the ring of stages, buffers for the results, and then the barriers and tile
// descriptions. The last KiB is slack for aligning it all to the swizzle.
template <int RingBytes, int BufferBytes, int PerComputeUnit>
struct LocalMemory {
  static constexpr int kBuffersAt = RingBytes, kControlAt = kBuffersAt + BufferBytes;
  static constexpr int kScratchBytes = kControlAt + 2048, kPerComputeUnit = PerComputeUnit;
  static_assert((kScratchBytes + 1024) * PerComputeUnit <= 228 * 1024);
};

inline constexpr int kWarpBufferBytes = kWarpRows * kLine * sizeof(float);

// One consumer warp group multiplies each 64 rows of a tile, and one more warp group feeds them.
// A tile of fewer rows is still multiplied as 64: the rest are whatever follows in local memory.
// A stage holds `Layers` of kLine of k each. Handing one over takes some 400 cycles, which small
// tiles must spread over more work.
// The two work-groups of a `Cluster` have the same rows, and each loads half of them for both.
template <int Rows, int Cols, int Layers, int Stages, int PerComputeUnit, int Cluster = 1>
struct Shape : LocalMemory<Stages * Layers*(Rows + Cols) * kLineBytes,
                           Rows / kWarpRows * kWarpBufferBytes, PerComputeUnit> {
  static constexpr int kRows = Rows, kCols = Cols, kStages = Stages, kPieces = Cols / kLine;
  static constexpr int kLayers = Layers, kStep = Layers * kLine, kCluster = Cluster;
  static constexpr int kConsumers = ceil_div(Rows, kWarpGroupRows), kBoxRows = Rows / kConsumers;
  static constexpr int kWorkItems = (kConsumers + 1) * kWarpGroup;
  static constexpr Tiling<int32_t> kTiling{kRows, kCols};
  static constexpr int kABytes = kRows * kLineBytes, kLayerBytes = kABytes + kCols * kLineBytes;
  static constexpr bool kStartsEarly = PerComputeUnit > 1;  // it fits beside an earlier kernel
};
using Wide = Shape<128, 256, 1, 4, 1, 2>;
using Large = Shape<128, 256, 1, 4, 1>;
using Medium = Shape<128, 128, 1, 6, 1>;
using Narrow = Shape<128, 64, 2, 4, 1>;
using Small = Shape<64, 64, 2, 6, 1>;
using Decode = Shape<16, 64, 2, 5, 2>;

inline constexpr int kTableBytes = 2048;  // a warp's scales and zero points

// For low-precision products. Each of two consumers takes kLine of the columns, which stay as they
// are stored. The buffers hold the consumer warps' tables, and later the accumulators.
struct Packed : LocalMemory<4 * (256 + 128) * kLineBytes, 8 * kTableBytes + 1024, 1> {
  static constexpr int kRows = 256, kCols = 128, kStages = 4, kPieces = kCols / kLine, kCluster = 1;
  static constexpr int kLayers = 1, kStep = kLine, kConsumers = kPieces, kBoxRows = kLine;
  static constexpr int kWorkItems = (kConsumers + 1) * kWarpGroup;
  static constexpr Tiling<int32_t> kTiling{kRows, kCols};
  static constexpr int kABytes = kRows * kLineBytes, kLayerBytes = kABytes + kCols * kLineBytes;
  static constexpr bool kStartsEarly = false;
};

struct Gemv {
  static constexpr int kRows = 8, kCols = 32, kMaxWarps = 8;
  static constexpr Tiling<int32_t> kTiling{kRows, kCols}, kPairedTiling{kRows, kCols / 2};
};

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// A 3-D tensor that TMA moves in boxes of `box_lines` swizzled lines of `line_bytes`.
struct TensorMapSpec {
  void* data;
  uint64_t sizes[3], stride_bytes[2];
  uint32_t element_bytes, line_bytes, box_lines;
};

struct Params {
  TensorMap a_map, b_map, out_map;  // first, where the kernel finds them by address
  Gemm p;
  int32_t* tile_counter;
  int32_t band;
  // For weight gradients: groups of at least `long_from` rows go first, unless it is 0. If one
  // reaches `halved_from`, their tiles have half the columns, so that more SMs share them.
  int32_t long_from, halved_from;
  bool starts_early;  // b and the groups may be read while the kernel ahead of this one vectors
  bool plain_store;   // the result is only rounded to the operands' type, and TMA can store it
  bool fused_store;
  bool paired;  // a tile holds its columns of both halves of a gate, and takes one pass
};

struct GemvParams {
  Gemm p;
  int32_t max_tiles;
  bool starts_early, fused_store, paired;  // as in Params
};

}  // namespace onednn_ops::gpu::hopper
