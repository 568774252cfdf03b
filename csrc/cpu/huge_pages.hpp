// A large result is fresh memory, and faulting it in 4 KiB pages can cost more than computing it.
#pragma once
#include <sys/mman.h>

#include "common/numbers.hpp"

namespace onednn_ops::cpu {

inline void prefer_huge_pages(void* data, int64_t bytes) {
  constexpr std::uintptr_t kHugePage = 2 << 20;
  const auto begin = reinterpret_cast<std::uintptr_t>(data);
  const auto first = ceil_div(begin, kHugePage) * kHugePage;
  const auto last = (begin + bytes) / kHugePage * kHugePage;
  if (data && last > first) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
}

inline void prefer_huge_pages(const Matrix& dense, int64_t elements) {
  prefer_huge_pages(dense.data, elements * bits_of(dense.type) / 8);
}

}  // namespace onednn_ops::cpu
