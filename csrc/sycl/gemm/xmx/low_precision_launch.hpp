// The low-precision products that the XMX engines take, and the kernel variant for each.
#pragma once
#include "sycl/gemm/common/operands.hpp"
#include "sycl/gemm/xmx/grid.hpp"
#include "sycl/gemm/xmx/low_precision.hpp"
#include "sycl/gemm/xmx/variants.hpp"

namespace onednn_ops::gpu::xmx {

// How an operand's chunks can be read, from worst to best.
enum class Reading { kNone, kByElement, kWide };

// Whether each vector lies within one block, which a shift of k finds at a 32-bit offset.
inline bool is_one_for_a_vector(const Blocks& blocks, int64_t sides, int64_t k_size, bool along_k) {
  if (!blocks.values.data) return true;
  const bool all_k = blocks.cols >= k_size;
  const bool covers = along_k ? all_k || blocks.cols >= kVectorLength
                              : blocks.rows >= sides || blocks.rows % kVectorLength == 0;
  return covers && (all_k || is_power_of_two(blocks.cols)) &&
         (k_size - 1) / blocks.cols * blocks.values.col_stride <= INT32_MAX;
}

inline Reading reading_of(const Gemm& p, const Operand& x, int64_t sides, bool along_k) {
  const Matrix& m = x.elements;
  const auto& [zero_point, scale] = x.scaling;
  const int bits = bits_of(m.type);
  const int64_t along = along_k ? m.col_stride : m.row_stride;
  const int64_t pitch = along_k ? m.row_stride : m.col_stride;
  const bool wide = along == 1 && reinterpret_cast<std::uintptr_t>(m.data) % 4 == 0 &&
                    (pitch | m.group_stride) * bits % 32 == 0;
  const Reading only_wide = wide ? Reading::kWide : Reading::kNone;
  if (!along_k && tiled_cols(p) % kVectorLength != 0) return Reading::kNone;

  if (p.arithmetic == kInt32)
    return bits == 8 && (!zero_point.values.data || zero_point.cols >= p.k) ? only_wide
                                                                            : Reading::kNone;
  if (bits > 8) return m.type == p.arithmetic && !is_scaled(x.scaling) ? only_wide : Reading::kNone;
  if ((zero_point.values.data && !is_small_integer(m.type)) ||
      !is_one_for_a_vector(zero_point, sides, p.k, along_k) ||
      !is_one_for_a_vector(scale, sides, p.k, along_k))
    return Reading::kNone;
  if (wide) return Reading::kWide;
  return max(along, m.col_stride) <= INT32_MAX / kChunkLength ? Reading::kByElement
                                                              : Reading::kNone;
}

// The engine names its shapes LowPrecisionDecode and LowPrecisionLarge. They also take 16-bit
// floats that are too poorly aligned for the other kernels.
template <class Engine>
void run_low_precision(const Gemm& p, OnednnOpsXmxCall& call) {
  using Io = typename Engine::Io;
  using Decode = typename Engine::LowPrecisionDecode;
  using Large = typename Engine::LowPrecisionLarge;
  if (p.arithmetic == kFloat32 || p.ragged == kRaggedK || p.k % kChunkLength != 0 ||
      !fits_32_bits(p, Decode::kTiling))
    return;
  const Reading a = reading_of(p, Operand::a_of(p), p.m, true);
  const Reading along = reading_of(p, Operand::b_of(p), p.n, true);
  const Reading b = max(along, reading_of(p, Operand::b_of(p), p.n, false));
  if (a == Reading::kNone || b == Reading::kNone) return;

  const bool along_k = b == along;
  const bool decode = along_k && wanted_shape(p, call.shape, 2 * Decode::kRows, 0) == kShapeDecode;
  const bool only_rounds = p.out.type == p.arithmetic && !has_epilogue(p) &&
                           finishes_in_registers<Io>(p) && !p.sum_scales[kColumnScale].data &&
                           !p.sum_scales[kTensorScaleOfB].data;
  const auto launch = [&](auto shape, auto type, auto along_k) {
    using S = decltype(shape);
    using Kernel = LowPrecisionKernel<S, type, along_k, Io>;
    launch_tiles<Kernel, S>(
        call.queue, p,
        LowPrecisionParams{p, a == Reading::kWide, b == Reading::kWide, only_rounds});
  };
  const auto offer_for = [&](auto type) {
    const int32_t shape = decode ? kShapeDecode : kShapeLarge;
    offer<Engine>(call, {kFamilyLowPrecision, shape, type, true, along_k}, [&] {
      if (decode) return launch(Decode{}, type, std::true_type{});
      along_k ? launch(Large{}, type, std::true_type{}) : launch(Large{}, type, std::false_type{});
    });
  };
  if (p.arithmetic == kBFloat16) offer_for(std::integral_constant<int32_t, kBFloat16>{});
  if (p.arithmetic == kFloat16) offer_for(std::integral_constant<int32_t, kFloat16>{});
  if (p.arithmetic == kInt32) offer_for(std::integral_constant<int32_t, kInt8>{});
}

}  // namespace onednn_ops::gpu::xmx
