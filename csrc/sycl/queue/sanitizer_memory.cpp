// The device sanitizer sees only SYCL's own allocations, so the sanitized tests put their tensors
// in these. Linked into the sanitized library alone.
#include <sycl/sycl.hpp>

#include "onednn_ops.h"

extern "C" ONEDNN_OPS_API void* onednn_ops_allocate(sycl::queue* queue, size_t bytes) {
  return sycl::aligned_alloc_shared(64, bytes, *queue);
}

extern "C" ONEDNN_OPS_API void onednn_ops_free(sycl::queue* queue, void* memory) {
  sycl::free(memory, *queue);
}
