// Launches an XMX kernel.
#pragma once
#include "sycl/launch/queue/launcher.hpp"

namespace onednn_ops::gpu::xmx {

// With as many work-groups as can be resident.
template <class Kernel, class S, class Params>
void launch_tiles(void* queue, const Gemm& p, const Params& params) {
  QueueLauncher launcher(queue);
  const int work_groups = resident_groups(launcher, S::kTiling.max_tiles(p), S::kPerComputeUnit);
  launcher.launch<Kernel>(params, {work_groups, S::kWorkItems});
}

}  // namespace onednn_ops::gpu::xmx
