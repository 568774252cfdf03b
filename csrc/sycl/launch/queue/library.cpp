// The SYCL library of the kernels that every device can compile.
#include <sycl/sycl.hpp>

#include "common/exports.hpp"
#include "sycl/launch/dispatch.hpp"
#include "sycl/launch/kernels.hpp"
#include "sycl/launch/queue/launcher.hpp"

namespace onednn_ops::gpu {
namespace {

OnednnOpsXmxCall ask_xmx(const Context& context, const Gemm& p, int32_t shape, uint64_t trusted) {
  OnednnOpsXmxCall call{context.stream, nullptr, trusted, 0, shape};
  if (const auto engine = reinterpret_cast<decltype(&onednn_ops_gemm)>(context.xmx_gemm))
    if (const char* error = engine(&p, &call)) throw std::runtime_error(error);
  return call;
}

void run(const std::vector<Step>& steps, Context& context) {
  context.untested = 0;
  for (const Step& step : steps)
    if (step.kind == kKindGemm)
      context.untested |=
          ask_xmx(context, step.problem.gemm, step.shape, 0).variant & ~context.tested;
  if (context.untested) return;

  QueueLauncher launcher(context.stream);
  const auto multiply = [&](const Gemm& p, int32_t shape) {
    const char* const ran = ask_xmx(context, p, shape, context.trusted).ran;
    return ran ? ran : dispatch(launcher, p, context.engine, shape);
  };
  context.ran = run_steps(steps, "portable", multiply,
                          [&](const auto& problem) { dispatch(launcher, problem); });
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
