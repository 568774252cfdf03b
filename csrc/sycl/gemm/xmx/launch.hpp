// Picks an XMX engine's kernel variant, and launches it if the caller trusts it.
//
// An engine names its shapes (Decode, Medium, Large), its Kernel template, kNames for the shapes,
// supports(gemm), and the params(gemm) that its kernels take.
#pragma once
#include "sycl/gemm/common/operands.hpp"
#include "sycl/gemm/xmx/grid.hpp"
#include "sycl/gemm/xmx/low_precision_launch.hpp"

namespace onednn_ops::gpu::xmx {

template <class Engine>
void run(const Gemm& p, OnednnOpsXmxCall& call) {
  using Decode = typename Engine::Decode;
  using Medium = typename Engine::Medium;
  if (p.low_precision && !p.a_rows) return run_low_precision<Engine>(p, call);
  if (p.a_rows || !suits_matrix_hardware(p, Decode::kTiling) || !Engine::supports(p)) return;
  // An `a` that is dense along its rows comes from a weight gradient, which is never thin.
  call.shape =
      a_is_dense_k(p) ? wanted_shape(p, call.shape, Decode::kRows, Medium::kRows) : kShapeLarge;
  call.variant = uint64_t{1} << (8 * call.shape + 4 * (p.a.type == kFloat16) + 2 * a_is_dense_k(p) +
                                 b_is_dense_k(p));
  if (!(call.variant & call.trusted)) return;

  with_operands(p, [&](auto type, auto a_dense_k, auto b_dense_k) {
    const auto launch = [&](auto shape) {
      using S = decltype(shape);
      using Kernel = typename Engine::template Kernel<S, type, a_dense_k, b_dense_k>;
      launch_tiles<Kernel, S>(call.queue, p, Engine::params(p));
    };
    if constexpr (a_dense_k) {
      if (call.shape == kShapeDecode) return launch(Decode{});
      if (call.shape == kShapeMedium) return launch(Medium{});
    }
    launch(typename Engine::template Large<a_dense_k, b_dense_k>{});
  });
  call.ran = Engine::kNames[call.shape - kShapeDecode];
}

}  // namespace onednn_ops::gpu::xmx
