// The memory that a 2D block instruction works in. Outside it, loads give zero and stores do
// nothing, so tile edges and the ends of groups need no masks.
#pragma once
#include "common/base.hpp"

namespace onednn_ops::gpu::xmx {

struct Surface {
  void* base;
  int width, height, pitch;  // bytes, rows, bytes
};

using Coordinate = int __attribute__((ext_vector_type(2)));  // column in elements, row

}  // namespace onednn_ops::gpu::xmx
