// What both XMX engines hold in registers.
//
// dpas multiplies an 8x16 piece of a by a 16xL piece of b, for a sub-group of L lanes. Pairs of
// 16-bit values are packed with the lower k in the lower bits. Component i of lane l holds:
//
//              L = 16 (xe)             L = 8 (xe_hpg)
//   a          Halves: a[i][l]         Pairs: a[i][2l], a[i][2l + 1]
//   b          Pairs: b[2i][l], b[2i + 1][l]
//   accumulators       Accumulators: c[i][l]
//
// With 8-bit integers the pieces are 32 deep, and two neighbours along k take each value's place.
#pragma once
#include "common/base.hpp"

// Fragments stay in registers only in unrolled loops.
#define ONEDNN_OPS_EACH_FRAGMENT _Pragma("unroll")

namespace onednn_ops::gpu::xmx {

inline constexpr int kFragmentRows = 8, kFragmentK = 16;

using Halves = short __attribute__((ext_vector_type(8)));
using Pairs = int __attribute__((ext_vector_type(8)));
using Accumulators = float __attribute__((ext_vector_type(8)));
using IntegerAccumulators = Pairs;

// 16 bytes of a line.
using Words = int __attribute__((ext_vector_type(4), may_alias));

// An address in global memory for each of 8 lanes. Only the instructions know how it is laid out.
using Cursor = unsigned __attribute__((ext_vector_type(2)));

}  // namespace onednn_ops::gpu::xmx
