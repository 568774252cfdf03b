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
template <int Rows, int Cols, int Layers, int Stages, int PerComputeUnit>
struct Shape : LocalMemory<Stages * Layers * (Rows + Cols) * kLineBytes,
                           Rows / kWarpRows * kWarpBufferBytes, PerComputeUnit> {
  static constexpr int kRows = Rows, kCols = Cols, kStages = Stages, kPieces = Cols / kLine;
  static constexpr int kLayers = Layers, kStep = Layers * kLine;
  static constexpr int kConsumers = ceil_div(Rows, kWarpGroupRows), kBoxRows = Rows / kConsumers;
  static constexpr int kWorkItems = (kConsumers + 1) * kWarpGroup;
  static constexpr Tiling<int32_t> kTiling{kRows, kCols};
  static constexpr int kABytes = kRows * kLineBytes, kLayerBytes = kABytes + kCols * kLineBytes;
  static constexpr bool kStartsEarly = PerComputeUnit > 1;  // it fits beside an earlier kernel
};
using Large = Shape<128, 256, 1, 4, 1>;
using Medium = Shape<128, 128, 1, 6, 1>;
using Narrow = Shape<128, 64, 2, 4, 1>;
using Small = Shape<64, 64, 2, 6, 1>;
using Decode = Shape<16, 64, 2, 5, 2>;

// For low-precision products. b stays as it is stored, in blocks of kLine x kLine elements of up to
// `MostBits`. Two consumers take a block each: side by side, or else of every other layer.
template <int Rows, int Cols, int Layers, int MostBits, int Stages, int PerComputeUnit>
struct PackedShape
    : LocalMemory<Stages * Layers * (Rows * kLineBytes + Cols * kLine * MostBits / 8),
                  2 * lesser(Rows, 32) * (kLine + 4) * sizeof(float), PerComputeUnit> {
  static constexpr int kRows = Rows, kCols = Cols, kStages = Stages, kPieces = Cols / kLine;
  static constexpr int kLayers = Layers, kStep = Layers * kLine, kMostBits = MostBits;
  static constexpr int kConsumers = 2, kBoxRows = lesser(Rows, kLine);
  static constexpr bool kSplitsDepth = kPieces == 1, kStartsEarly = PerComputeUnit > 1;
  // Only a whole warp group can hand its registers to the consumers.
  static constexpr int kWorkItems = kConsumers * kWarpGroup + (kSplitsDepth ? 32 : kWarpGroup);
  static constexpr Tiling<int32_t> kTiling{kRows, kCols};
  static constexpr int kABytes = kRows * kLineBytes, kBBytes = kLine * kLine * MostBits / 8;
  static constexpr int kLayerBytes = kABytes + kPieces * kBBytes;
};
using PackedLarge = PackedShape<256, 128, 1, 16, 4, 1>;
using PackedDecode = PackedShape<16, 64, 4, 8, 4, 2>;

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
  Product p;
  int32_t* tile_counter;
  int32_t band;
  bool starts_early;  // b and the groups may be read while the kernel ahead of this one runs
  bool plain_store;   // the result is only rounded to the operands' type, and TMA can store it
  bool fused_store;
  bool paired;  // a tile holds its columns of both halves of a gate, and takes one pass
};

}  // namespace onednn_ops::gpu::hopper
