// Submits kernels to a SYCL queue, which on XPU is torch's current stream.
#pragma once
#include <sycl/sycl.hpp>

#include "sycl/launch/grid.hpp"

namespace onednn_ops::gpu {

class QueueLauncher {
 public:
  static constexpr bool kCuda = false;

  explicit QueueLauncher(void* queue) : queue_(*static_cast<sycl::queue*>(queue)) {}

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

}  // namespace onednn_ops::gpu
