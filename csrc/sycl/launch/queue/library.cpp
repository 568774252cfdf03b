// The SYCL library of the kernels that every device can compile.
#include <sycl/sycl.hpp>

#include "common/exports.hpp"
#include "sycl/launch/dispatch.hpp"
#include "sycl/launch/kernels.hpp"
#include "sycl/launch/queue/fused_gate.hpp"
#include "sycl/launch/queue/launcher.hpp"

namespace onednn_ops::gpu {
namespace {

void ask_xmx(const Context& context, const Gemm& p, OnednnOpsXmxCall& call) {
  if (const auto engine = reinterpret_cast<decltype(&onednn_ops_gemm)>(context.xmx_gemm))
    if (const char* error = engine(&p, &call)) throw std::runtime_error(error);
}

// What the engine would run for a GEMM's step: if it can, with the GateBackward that follows.
OnednnOpsXmxCall plan_xmx(const Context& context, const Step& step, const Step* end) {
  const Gemm& p = step.problem.gemm;
  OnednnOpsXmxCall call{context.stream, nullptr, 0, context.tested & ~context.trusted, step.shape};
  if (const Step* next = &step + 1; next != end && next->kind == kKindGateBackward) {
    call.gate = &next->problem.gate_backward;
    if (call.gate->terms && call.gate->grad.data == p.out.data) ask_xmx(context, p, call);
  }
  if (!call.variant) call.gate = nullptr, ask_xmx(context, p, call);
  return call;
}

void run(const std::vector<Step>& steps, Context& context) {
  std::vector<OnednnOpsXmxCall> plans;
  context.untested = 0;
  for (const Step& step : steps)
    if (step.kind == kKindGemm)
      context.untested |=
          plans.emplace_back(plan_xmx(context, step, steps.data() + steps.size())).variant &
          ~context.tested;
  if (context.untested) return;

  QueueLauncher launcher(context.stream);
  auto plan = plans.begin();
  const void* fused = nullptr;
  const auto multiply = [&](const Gemm& p, int32_t shape) {
    OnednnOpsXmxCall& call = *plan++;
    if (!call.variant) return dispatch(launcher, p, context.engine, shape);
    call.trusted = context.trusted;
    const auto launch = [&] { ask_xmx(context, p, call); };
    call.gate ? dispatch_around(launcher, *call.gate, call.cols_of_term, launch) : launch();
    fused = call.gate;
    return call.ran;
  };
  context.ran = run_steps(steps, "portable", multiply, [&](const auto& problem) {
    if (&problem != fused) dispatch(launcher, problem);
  });
}

}  // namespace
}  // namespace onednn_ops::gpu

ONEDNN_OPS_EXPORT_RUN(onednn_ops::gpu::run)

const char* onednn_ops_cpu_queue(void** queue) {
  return onednn_ops::guarded([&] {
    // Never destroyed: the runtime may be gone at exit.
    static auto* shared = new sycl::queue(sycl::cpu_selector_v, sycl::property::queue::in_order{});
    *queue = shared;
  });
}

const char* onednn_ops_wait(void* queue) {
  return onednn_ops::guarded([&] { static_cast<sycl::queue*>(queue)->wait_and_throw(); });
}
