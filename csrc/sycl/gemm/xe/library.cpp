// The xe engine's library: its shapes, and the problems that it takes.
#define ONEDNN_OPS_HARDWARE_MATH
#include "common/exports.hpp"
#include "sycl/gemm/xe/gemm.hpp"
#include "sycl/gemm/xe/packed_launch.hpp"
#include "sycl/gemm/xmx/launch.hpp"
#include "sycl/gemm/xmx/shape.hpp"

namespace onednn_ops::gpu::xe {

struct Engine {
  // 32x64 accumulators fill half of a sub-group's 256 registers, and a step's fragments most of the
  // rest. A b that is dense along k takes four times the loads, so there the accumulators are
  // 64x32.
  template <bool ADenseK, bool BDenseK>
  using Large = std::conditional_t<ADenseK && BDenseK, Shape<16, 64, 32, 4, 8, 64, 256>,
                                   Shape<16, 32, 64, 8, 4, 64, 256>>;
  using Medium = Shape<16, 32, 32, 2, 4, 32, 256>;
  using Decode = Shape<16, 8, 16, 1, 4, 32, 128>;
  using LowPrecisionLarge = InParts<Shape<16, 32, 64, 8, 4, 32, 256>, 1>;
  using LowPrecisionDecode = InParts<Shape<16, 8, 16, 1, 2, 32, 128>, 8>;
  static constexpr const char* kNames[] = {"xe:decode", "xe:medium", "xe:large"};

  template <class S, int32_t Type, bool ADenseK, bool BDenseK>
  using Kernel = GemmKernel<S, Type, ADenseK, BDenseK>;

  static bool supports(const Gemm& p) { return is_surface(a_lines(p)) && is_surface(b_lines(p)); }

  static Params params(const Gemm& p) { return {p, false}; }
};

// False if it leaves the GEMM to the kernels with the general epilogue.
bool run_fused(const Gemm& p, OnednnOpsXmxCall& call) {
  const int32_t shape = float_shape<Engine>(p, call.shape);
  if (!takes_floats<Engine>(p) || shape == kShapeDecode || !finishes_in_registers(p) ||
      (!a_is_dense_k(p) && has_epilogue(p)))
    return false;
  if (!(shape == kShapeMedium ? fits_one_launch<Engine::Medium>(p)
                              : fits_one_launch<Engine::Large<true, true>>(p)))
    return false;
  call.variant = uint64_t{1} << ((shape == kShapeLarge ? 56 : 0) + operands_number(p));
  if (!(call.variant & call.trusted)) return true;

  with_operands(p, [&](auto type, auto a_dense_k, auto b_dense_k) {
    const auto launch = [&](auto known) {
      using S = decltype(known);
      launch_fused<GemmKernel<S, type, a_dense_k, b_dense_k, true>, S>(
          call.queue, Params{p, p.gate.layout == kGateHalves});
    };
    if constexpr (a_dense_k)
      if (shape == kShapeMedium) return launch(Engine::Medium{});
    launch(Engine::Large<a_dense_k, b_dense_k>{});
  });
  call.ran = Engine::kNames[shape - kShapeDecode];
  return true;
}

void run(const Gemm& p, OnednnOpsXmxCall& call) {
  if (!run_packed(p, call, Engine::kNames) && !run_fused(p, call)) xmx::run<Engine>(p, call);
}

}  // namespace onednn_ops::gpu::xe

ONEDNN_OPS_EXPORT_GEMM(onednn_ops::gpu::xe::run)
