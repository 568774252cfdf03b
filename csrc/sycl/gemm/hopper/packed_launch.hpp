// Which low-precision products the Hopper engine takes, and their launch.
#pragma once
#include "common/numbers.hpp"
#include "sycl/gemm/hopper/launch.hpp"

namespace onednn_ops::gpu::hopper {

template <int32_t Type, bool BDenseK>
struct PackedKernel;
template <int32_t Type>
struct GemvKernel;

// b as lines of bytes.
inline Lines packed_lines(const Gemm& p) {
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

// Adjacent elements must share a scale, whose offset is computed by 32-bit shifts.
inline bool suits_dequantizer(const Gemm& p, const Blocks& blocks) {
  const Matrix& values = blocks.values;
  if (!values.data) return true;
  const int64_t last =
      offset_of(values, p.groups.count - 1, (p.k - 1) / blocks.rows, (p.n - 1) / blocks.cols);
  const int neighbours = p.b.type == kFloat4E2M1 ? 16 : 32;
  return (b_is_dense_k(p) ? blocks.rows : blocks.cols) >= neighbours &&
         is_power_of_two(blocks.rows) && is_power_of_two(blocks.cols) && values.type != kInt64 &&
         last < INT32_MAX;
}

// The streaming kernel's lanes read whole vectors of 16 bytes. It alone can gather a's rows.
inline bool streams(const Gemm& p) {
  const int bits = bits_of(p.b.type);
  return b_is_dense_k(p) && bits <= 8 && p.k % (128 / bits) == 0 &&
         Gemv::kCols * p.b.col_stride + p.k < INT32_MAX;
}

inline bool supports_packed(const Gemm& p) {
  const Scaling& scaling = p.b_scaling;
  return p.low_precision && bits_of(p.arithmetic) == 16 && p.a.type == p.arithmetic &&
         (!p.a_rows || streams(p)) && p.ragged != kRaggedK &&
         fits_32_bits(p, Gemv::kPairedTiling) && a_is_dense_k(p) && movable(a_lines(p)) &&
         movable(packed_lines(p)) && suits_dequantizer(p, scaling.scale) &&
         suits_dequantizer(p, scaling.zero_point) &&
         (is_small_integer(p.b.type) || !scaling.zero_point.values.data);
}

inline bool fuses_packed(const Gemm& p) {
  const auto in_floats = [](const Matrix& matrix) { return !matrix.data || is_float(matrix.type); };
  return fuses<Packed>(p) && !p.residual.data && in_floats(p.sum_scales[kColumnScale]) &&
         in_floats(p.bias) && !p.sum_scales[kRowScale].data &&
         !p.sum_scales[kTensorScaleOfA].data && !p.out_scale.data && !p.out_zero_point.data;
}

template <int32_t Type, bool BDenseK, class Launcher>
void launch_packed(Launcher& launcher, const Gemm& p) {
  Params params{};
  params.p = p;
  params.fused_store = fuses_packed(p);
  params.paired = params.fused_store && p.gate.layout == kGateHalves;
  TensorMapSpec b = map_of(packed_lines(p), p.groups.count, kLine);
  b.element_bytes = 1, b.line_bytes = kLine * bits_of(p.b.type) / 8;
  launcher.encode(params.b_map, b);
  launch_tiles<Packed, PackedKernel<Type, BDenseK>>(launcher, params);
}

// Fewer warps a tile cut the share of prologue and reduction, if there are enough tiles to fill the
// GPU.
inline int gemv_warps(const Gemm& p, int64_t tiles, int units) {
  if (tiles <= 2 * units) return 8;
  return tiles <= (p.k > 1024 ? 16 : 4) * units ? 4 : 2;
}

template <int32_t Type, class Launcher>
void launch_gemv(Launcher& launcher, const Gemm& p) {
  GemvParams params{};
  params.p = p;
  params.starts_early = may_start_early(launcher, p);
  // A lane reaches a gate's twins by a 32-bit offset.
  params.fused_store =
      fuses_packed(p) && (p.gate.layout != kGateHalves || p.n * p.b.col_stride < INT32_MAX);
  params.paired = params.fused_store && p.gate.layout == kGateHalves;
  params.max_tiles = (params.paired ? Gemv::kPairedTiling : Gemv::kTiling).max_tiles(p);
  const int warps = gemv_warps(p, params.max_tiles, launcher.compute_units());
  launcher.template launch<GemvKernel<Type>>(
      params, {resident_groups(launcher, params.max_tiles, 16 / warps), 32 * warps});
  note_launched(launcher, p);
}

template <class Launcher>
const char* dispatch_packed(Launcher& launcher, const Gemm& p, int32_t asked) {
  // The GEMV dequantizes the weights again for each 8 rows, but its small tiles fill more SMs.
  const int max_rows = 2 * Packed::kTiling.max_tiles(p) <= launcher.compute_units() ? 32 : 10;
  const bool gemv = p.a_rows || (wanted_shape(p, asked, max_rows, 0) == kShapeDecode && streams(p));
  return with_operands(p, [&](auto type, auto, auto b_dense_k) {
    if (gemv)
      launch_gemv<type>(launcher, p);
    else
      launch_packed<type, b_dense_k>(launcher, p);
    return gemv ? "hopper:streaming" : "hopper:packed";
  });
}

}  // namespace onednn_ops::gpu::hopper
