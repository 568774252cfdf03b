// The GEMMs that PackedKernel takes. The engine names its shapes: PackedDecode, Medium and Large.
#pragma once
#include "sycl/gemm/xmx/packed.hpp"
#include "sycl/gemm/xmx/variants.hpp"

namespace onednn_ops::gpu::xmx {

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

// For a GEMM that finishes in registers. False if it leaves it to another kernel.
template <class Engine>
bool run_packed(const Gemm& p, OnednnOpsXmxCall& call) {
  using Io = typename Engine::Io;
  using Decode = typename Engine::PackedDecode;
  const int format = format_of(p), bits = bits_of(p.b.type);
  const Lines b{p.b.data, p.k, p.n, p.b.col_stride * bits / 8, p.b.group_stride * bits / 8, true};
  if (format < 0 || p.residual.data || bits_of(p.a.type) != 16 || is_scaled(p.a_scaling) ||
      !a_is_dense_k(p) || (p.low_precision && p.arithmetic != p.a.type) || p.ragged == kRaggedK ||
      p.b.row_stride != 1 || p.k % kPackedStep != 0 ||
      !fits_32_bits(p, {Decode::kRows, Decode::kCols / 2}) || !Io::suits_codes(b, bits))
    return false;
  int32_t shape = wanted_shape(p, call.shape, Decode::kRows, kMaxMediumRows);
  const auto suits = [&] {
    return Io::suits_rows(p, shape) && (bits < 16 || shape == kShapeDecode);
  };
  if (p.a_rows && !suits()) shape = kShapeDecode;
  if (!suits()) return false;

  const auto in_shape = [&](auto known) {
    using S = decltype(known);
    const PackedParams params{{p}, format};
    return fits_one_launch<S>(p) &&
           offer<Engine>(call, {kFamilyPacked, shape, p.a.type, true, true}, [&] {
             p.a.type == kBFloat16
                 ? launch_own_tiles<PackedKernel<S, kBFloat16, Io>, S>(call.queue, params)
                 : launch_own_tiles<PackedKernel<S, kFloat16, Io>, S>(call.queue, params);
           });
  };
  return shape == kShapeDecode   ? in_shape(Decode{})
         : shape == kShapeMedium ? in_shape(typename Engine::PackedMedium{})
                                 : in_shape(typename Engine::PackedLarge{});
}

}  // namespace onednn_ops::gpu::xmx
