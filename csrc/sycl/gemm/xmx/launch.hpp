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
bool takes_floats(const Gemm& p) {
  return !p.a_rows && suits_matrix_hardware(p, Engine::Decode::kTiling) && Engine::supports(p);
}

// An `a` that is dense along its rows comes from a weight gradient, which is never thin.
template <class Engine>
int32_t float_shape(const Gemm& p, int32_t asked) {
  return a_is_dense_k(p) ? wanted_shape(p, asked, Engine::Decode::kRows, Engine::Medium::kRows)
                         : kShapeLarge;
}

// The low three bits of a variant's number.
inline int operands_number(const Gemm& p) {
  return 4 * (p.a.type == kFloat16) + 2 * a_is_dense_k(p) + b_is_dense_k(p);
}

template <class Engine>
void run(const Gemm& p, OnednnOpsXmxCall& call) {
  using Decode = typename Engine::Decode;
  using Medium = typename Engine::Medium;
  if (p.low_precision && !p.a_rows) return run_low_precision<Engine>(p, call);
  if (!takes_floats<Engine>(p)) return;
  call.shape = float_shape<Engine>(p, call.shape);
  call.variant = uint64_t{1} << (8 * call.shape + operands_number(p));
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
