// How the quantize kernels share their work, and what they are given. The format is a vector-time
// value, so that a device compiles each kernel just once.
#pragma once
#include "common/quantize.hpp"

namespace onednn_ops::gpu {

// A work-item takes vectors of kVector elements. A team of 2^team_bits work-items shares a block.
struct QuantizeShape {
  static constexpr int kWorkItems = 256, kVector = 16;
  // The dense kernel loads this many vectors before it uses any, to cover the memory's latency.
  static constexpr int kHeldVectors = 2;
  static constexpr int kDenseGroups = 4, kBlocksGroups = 4;  // resident on a compute unit
};

struct QuantizeLaunch {
  // A block of several parts takes a launch for each step. Any other takes all three in one.
  enum Steps { kMeasure = 1, kScale = 2, kEncode = 4 };

  Quantize p;
  int32_t team_bits = 0, steps = 0;
  int32_t rows_first = 0;  // neighbouring teams take neighbouring rows, for a transposed input
};

}  // namespace onednn_ops::gpu
