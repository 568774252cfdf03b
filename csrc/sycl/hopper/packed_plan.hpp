// Which low-precision products the Hopper engine takes, and their launch.
#pragma once
#include "common/numbers.hpp"
#include "sycl/hopper/plan.hpp"

namespace onednn_ops::gpu::hopper {

template <class S, int32_t Type, bool BDenseK>
struct PackedKernel;

// b as lines of bytes.
inline Lines packed_lines(const Product& p) {
  const int bits = bits_of(p.b.type);
  const bool dense_k = b_is_dense_k(p);
  const bool odd_half = p.gate.layout == kGateHalves && tiled_cols(p) % 32 != 0;
  return {p.b.data,
          ceil_div((dense_k ? p.k : p.n) * bits, 8),
          dense_k ? p.n : p.k,
          (dense_k ? p.b.col_stride : p.b.row_stride) * bits / 8,
          p.b.group_stride * bits / 8,
          dense_k ? p.b.row_stride == 1 : !odd_half};
}

// Each 16 neighbours in memory must share a value, whose place is found in 32 bits by a shift.
inline bool suits_expansion(const Product& p, const Blocks& blocks) {
  const Matrix& values = blocks.values;
  if (!values.data) return true;
  const int64_t last = offset_of(values, p.groups.count - 1, (p.k - 1) / blocks.rows, (p.n - 1) / blocks.cols);
  return (b_is_dense_k(p) ? blocks.rows : blocks.cols) % 16 == 0 &&
         (blocks.rows & (blocks.rows - 1)) == 0 && values.type != kInt64 && last < INT32_MAX;
}

inline bool supports_packed(const Product& p) {
  const Scaling& scaling = p.b_scaling;
  const bool integers = p.b.type == kUInt4 || p.b.type == kUInt8 || p.b.type == kInt8;
  return p.low_precision && bits_of(p.arithmetic) == 16 && p.a.type == p.arithmetic &&
         !p.a_rows && p.ragged != kRaggedDepth && fits_32_bits(p, PackedDecode::kTiling) &&
         a_is_dense_k(p) && movable(a_lines(p)) && movable(packed_lines(p)) &&
         suits_expansion(p, scaling.scale) && suits_expansion(p, scaling.zero_point) &&
         (integers || !scaling.zero_point.values.data);
}

template <class S, int32_t Type, bool BDenseK, class Launcher>
void launch_packed(Launcher& launcher, const Product& p) {
  Params params{};
  params.p = p;
  TensorMapSpec b = map_of(packed_lines(p), p.groups.count, kLine);
  b.element_bytes = 1, b.line_bytes = kLine * bits_of(p.b.type) / 8;
  launcher.encode(params.b_map, b);
  launch_tiles<S, PackedKernel<S, Type, BDenseK>>(launcher, params);
}

template <class Launcher>
const char* plan_packed(Launcher& launcher, const Product& p, int32_t asked) {
  const bool decodes = wanted_shape(p, asked, PackedDecode::kRows, 0) == kShapeDecode &&
                       bits_of(p.b.type) <= PackedDecode::kMostBits;
  return with_operands(p, [&](auto type, auto, auto b_dense_k) {
    if (decodes)
      launch_packed<PackedDecode, type, b_dense_k>(launcher, p);
    else
      launch_packed<PackedLarge, type, b_dense_k>(launcher, p);
    return decodes ? "hopper:packed_decode" : "hopper:packed_large";
  });
}

}  // namespace onednn_ops::gpu::hopper
