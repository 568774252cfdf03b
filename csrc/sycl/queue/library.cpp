// The SYCL library of the kernels that every device can compile.
#include <sycl/sycl.hpp>

#include "common/exports.hpp"
#include "sycl/gradients.hpp"
#include "sycl/plan.hpp"
#include "sycl/portable/decode.hpp"
#include "sycl/portable/tiled.hpp"
#include "sycl/queue/launcher.hpp"

namespace onednn_ops::gpu {
namespace {

template <class Problem>
void run(const Problem& problem, Context& context) {
  QueueLauncher launcher(context.stream);
  context.ran = plan(launcher, problem, context);
}

}  // namespace
}  // namespace onednn_ops::gpu

ONEDNN_OPS_EXPORT_ALL(onednn_ops::gpu::run)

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
