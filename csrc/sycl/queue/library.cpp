// The SYCL library: submits the kernels to a queue, which on XPU is torch's current stream.
#include <sycl/sycl.hpp>

#include "common/exports.hpp"
#include "sycl/gradients.hpp"
#include "sycl/plan.hpp"
#include "sycl/portable/decode.hpp"
#include "sycl/portable/tiled.hpp"

namespace onednn_ops::gpu {
namespace {

class QueueLauncher {
 public:
  static constexpr bool kCuda = false;

  explicit QueueLauncher(sycl::queue& queue) : queue_(queue) {}

  // SYCL counts an Intel GPU's vector engines. Local memory and work-groups belong to Xe cores.
  int compute_units() const {
    namespace intel = sycl::ext::intel::info::device;
    const sycl::device device = queue_.get_device();
    const int units = device.get_info<sycl::info::device::max_compute_units>();
    if (!device.has(sycl::aspect::ext_intel_gpu_eu_count_per_subslice)) return units;
    return ceil_div<int>(units, device.get_info<intel::gpu_eu_count_per_subslice>());
  }

  template <class Kernel, class Params>
  void launch(const Params& params, Grid grid) {
    const size_t items = grid.work_items;
    queue_.parallel_for(sycl::nd_range<1>{grid.work_groups * items, items}, Kernel{params});
  }

 private:
  sycl::queue& queue_;
};

template <class Problem>
void run(const Problem& problem, Context& context) {
  QueueLauncher launcher(*static_cast<sycl::queue*>(context.stream));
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
