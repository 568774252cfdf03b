// Picks an XMX engine's kernel variant for a GEMM.
//
// An engine names its shapes, its Kernel template, kNames for the shapes, supports(gemm), and its
// Io, through which the kernels that both engines share reach memory.
#pragma once
#include "common/exports.hpp"
#include "sycl/gemm/xmx/endings.hpp"
#include "sycl/gemm/xmx/low_precision_launch.hpp"
#include "sycl/gemm/xmx/packed_launch.hpp"

namespace onednn_ops::gpu::xmx {

template <class Engine, class Ending>
bool run_floats(const typename Ending::OwnParams& params, int32_t family, OnednnOpsXmxCall& call) {
  using Decode = typename Engine::Decode;
  using Medium = typename Engine::Medium;
  const Gemm& p = params.p;
  if (p.a_rows || !suits_matrix_hardware(p, Decode::kTiling) || !Engine::supports(p)) return false;
  // An `a` that is dense along its rows comes from a weight gradient, which is never thin.
  const int32_t shape =
      a_is_dense_k(p) ? wanted_shape(p, call.shape, Decode::kRows, Medium::kRows) : kShapeLarge;
  return with_operands(p, [&](auto type, auto a_dense_k, auto b_dense_k) {
    const auto in_shape = [&](auto known) {
      using S = decltype(known);
      using Kernel = typename Engine::template Kernel<S, type, a_dense_k, b_dense_k, Ending>;
      if (Ending::kOwnsTile && !fits_one_launch<S>(p)) return false;
      if constexpr (std::is_same_v<Ending, ThroughGate>) call.cols_of_term = S::kSubCols;
      return offer<Engine>(call, {family, shape, type, a_dense_k, b_dense_k}, [&] {
        Ending::kOwnsTile ? launch_own_tiles<Kernel, S>(call.queue, params)
                          : launch_tiles<Kernel, S>(call.queue, p, params);
      });
    };
    if constexpr (a_dense_k && !Ending::kOwnsTile)
      if (shape == kShapeDecode) return in_shape(Decode{});
    if constexpr (a_dense_k)
      if (shape == kShapeMedium) return in_shape(Medium{});
    if constexpr (a_dense_k || !std::is_same_v<Ending, ThroughGate>)
      if (shape == kShapeLarge)
        return in_shape(typename Engine::template Large<a_dense_k, b_dense_k, Ending>{});
    return false;
  });
}

template <class Engine>
void run(const Gemm& p, OnednnOpsXmxCall& call) {
  using Io = typename Engine::Io;
  if (call.gate) {
    if (passes_gate_in_registers<Io>(p, *call.gate))
      run_floats<Engine, ThroughGate>({{p}, *call.gate}, kFamilyThroughGate, call);
    return;
  }
  if (finishes_in_registers<Io>(p)) {
    if (run_packed<Engine>(p, call)) return;
    if ((a_is_dense_k(p) || !has_epilogue(p)) && run_floats<Engine, Fused>({p}, kFamilyFused, call))
      return;
  }
  if (!run_floats<Engine, General>({p}, kFamilyGeneral, call) && !p.a_rows)
    run_low_precision<Engine>(p, call);
}

// Floats that only the low-precision kernel can read are better served by aligned copies.
template <class Engine>
bool takes(const Gemm& p, uint64_t refused) {
  OnednnOpsXmxCall call{};
  call.refused = refused;
  run<Engine>(p, call);
  return call.variant && (p.low_precision ||
                          variants()[__builtin_ctzll(call.variant)].family != kFamilyLowPrecision);
}

}  // namespace onednn_ops::gpu::xmx

// With no variant trusted, onednn_ops_gemm launches nothing, and only names the variant.
#define ONEDNN_OPS_EXPORT_ENGINE(Engine)                                                  \
  ONEDNN_OPS_EXPORT_VERSION                                                               \
  const char* onednn_ops_gemm(const OnednnOpsGemm* gemm, OnednnOpsXmxCall* call) {        \
    return onednn_ops::guarded([&] { onednn_ops::gpu::xmx::run<Engine>(*gemm, *call); }); \
  }                                                                                       \
  int32_t onednn_ops_engine_takes(const OnednnOpsGemm* gemm, uint64_t refused) {          \
    return onednn_ops::gpu::xmx::takes<Engine>(*gemm, refused);                           \
  }                                                                                       \
  const OnednnOpsVariant* onednn_ops_variant(int32_t bit) {                               \
    const auto& all = onednn_ops::gpu::xmx::variants();                                   \
    return size_t(bit) < all.size() ? &all[bit] : nullptr;                                \
  }
