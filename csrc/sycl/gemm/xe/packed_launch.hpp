// The GEMMs that PackedKernel takes, and its shapes.
#pragma once
#include "sycl/gemm/xe/packed.hpp"
#include "sycl/gemm/xmx/grid.hpp"
#include "sycl/gemm/xmx/shape.hpp"

namespace onednn_ops::gpu::xe {

// With few rows, k is split four ways, so that a narrow GEMM still fills the card.
// Decoding fits 128 registers on Xe2, but would spill on Nova Lake P and Crescent Island.
using PackedDecode = InParts<Shape<16, 8, 32, 1, 1, kPackedStep, 256>, 4>;
using PackedMedium = InParts<Shape<16, 32, 32, 1, 1, kPackedStep, 256>, 4>;
// Tall accumulators share each dequantized weight between more rows.
using PackedLarge = InParts<Shape<16, 64, 32, 4, 8, kPackedStep, 256>, 1>;
inline constexpr int kMaxMediumRows = 128;

// Whether one aligned load gives a lane its `count` values of a step.
inline bool suits_steps(const Gemm& p, const Blocks& blocks, int32_t type, int count) {
  const Matrix& m = blocks.values;
  if (!m.data || !count) return !m.data && !count;
  const auto is_found_by_shift = [](int64_t block, int64_t size) {
    return block >= size || is_power_of_two(block);
  };
  const bool fits = count > 1 ? blocks.rows * count == kPackedStep
                              : blocks.rows >= kPackedStep && is_found_by_shift(blocks.rows, p.k);
  const bool is_near =
      m.group_stride <= UINT32_MAX && ceil_div(p.n, blocks.cols) * m.col_stride + p.k < 1 << 29;
  return fits && is_near && (m.type == kFloat16 ? kBFloat16 : m.type) == type &&
         is_found_by_shift(blocks.cols, p.n) && (m.row_stride == 1 || blocks.rows >= p.k) &&
         (m.col_stride | m.group_stride) % count == 0 &&
         reinterpret_cast<std::uintptr_t>(m.data) % (count * bits_of(type) / 8) == 0;
}

// b's place in Formats, or -1.
inline int format_of(const Gemm& p) {
  int found = -1;
  Formats::find([&](int place, auto format) {
    using F = decltype(format);
    if (p.b.type == (F::kBits == 16 ? p.a.type : F::kElement) &&
        suits_steps(p, p.b_scaling.scale, F::kScale, F::kScales) &&
        suits_steps(p, p.b_scaling.zero_point, kUInt8, F::kHasZeroPoint ? F::kScales : 0))
      found = place;
    return found >= 0;
  });
  return found;
}

// False if it leaves the GEMM to another kernel.
inline bool run_packed(const Gemm& p, OnednnOpsXmxCall& call, const char* const* names) {
  const int format = format_of(p), bits = bits_of(p.b.type);
  const Lines b{p.b.data, p.k, p.n, p.b.col_stride * bits / 8, p.b.group_stride * bits / 8, true};
  if (format < 0 || bits_of(p.a.type) != 16 || is_scaled(p.a_scaling) || !a_is_dense_k(p) ||
      (p.low_precision && p.arithmetic != p.a.type) || p.ragged == kRaggedK ||
      p.b.row_stride != 1 || p.k % kPackedStep != 0 ||
      !fits_32_bits(p, {PackedDecode::kRows, PackedDecode::kCols / 2}) || !is_surface(b, bits) ||
      !finishes_in_registers(p))
    return false;
  const int32_t shape =
      p.a_rows ? kShapeDecode : wanted_shape(p, call.shape, PackedDecode::kRows, kMaxMediumRows);
  if (shape == kShapeDecode ? !a_lines(p).aligned(4, 4) || a_lines(p).pitch_bytes > INT32_MAX
                            : bits == 16 || !is_surface(a_lines(p)))
    return false;
  if (!(shape == kShapeDecode   ? fits_one_launch<PackedDecode>(p)
        : shape == kShapeMedium ? fits_one_launch<PackedMedium>(p)
                                : fits_one_launch<PackedLarge>(p)))
    return false;
  call.shape = shape;
  call.variant = uint64_t{1} << (48 + 4 * (p.a.type == kFloat16) + shape);
  if (!(call.variant & call.trusted)) return true;

  const PackedParams params{{p, p.gate.layout == kGateHalves}, format};
  const auto launch = [&](auto known) {
    using S = decltype(known);
    if (p.a.type == kBFloat16)
      return launch_fused<PackedKernel<S, kBFloat16>, S>(call.queue, params);
    launch_fused<PackedKernel<S, kFloat16>, S>(call.queue, params);
  };
  if (shape == kShapeDecode) launch(PackedDecode{});
  if (shape == kShapeMedium) launch(PackedMedium{});
  if (shape == kShapeLarge) launch(PackedLarge{});
  call.ran = names[shape - kShapeDecode];
  return true;
}

}  // namespace onednn_ops::gpu::xe
