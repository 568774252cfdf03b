// A work-group's local memory.
#pragma once
#include <sycl/sycl.hpp>

#include "common/base.hpp"

namespace onednn_ops::gpu {

// One uninitialised T for the work-group. Its size is fixed at compile time, so it needs no
// accessor among the kernel's parameters and no scratch memory, which XPU graph capture refuses.
template <class T>
ONEDNN_OPS_INLINE T& local_memory(sycl::nd_item<1> item) {
  return *sycl::ext::oneapi::group_local_memory_for_overwrite<T>(item.get_group());
}

}  // namespace onednn_ops::gpu
