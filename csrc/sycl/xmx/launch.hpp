// Launches an XMX kernel, with the hardware's instructions or with their emulation.
#pragma once
#include "sycl/queue/launcher.hpp"

// A development build compiles each engine a second time, for the CPU device.
#ifdef ONEDNN_OPS_EMULATE
#include "sycl/xmx/emulation.hpp"
#else
#include "sycl/xmx/intrinsics.hpp"
#endif

namespace onednn_ops::gpu::xmx {

#ifdef ONEDNN_OPS_EMULATE
using Instructions = Emulation;
#else
using Instructions = Intrinsics;
#endif

// `params(instructions)` gives what the kernel takes.
template <class Kernel, class S, class Params>
void launch_tiles(void* queue, const Product& p, Params params) {
  QueueLauncher launcher(queue);
  const int work_groups = resident_groups(launcher, S::kTiling.most(p), S::kPerComputeUnit);
  Instructions::run(launcher.queue(), [&](Instructions instructions) {
    launcher.launch<Kernel>(params(instructions), {work_groups, S::kWorkItems});
  });
}

}  // namespace onednn_ops::gpu::xmx
