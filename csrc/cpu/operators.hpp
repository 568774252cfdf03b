#pragma once
#include <sys/mman.h>

#include <vector>

#include "common/numbers.hpp"
#include "common/tiles.hpp"

namespace onednn_ops::cpu {

#define ONEDNN_OPS_DECLARE_RUN(Type, member) void run(const Type&, int threads);
ONEDNN_OPS_PROBLEMS(ONEDNN_OPS_DECLARE_RUN)

// The spans of the first `count` groups, in order and apart, whatever ends are stored.
inline std::vector<Span<int64_t>> spans_of(const Groups& groups, int64_t count, int64_t size) {
  std::vector<Span<int64_t>> spans(count);
  for (int64_t group = 0, begin = 0; group < count; ++group) {
    spans[group] = {begin, greater(begin, stored_end(groups, group, size))};
    begin = spans[group].end;
  }
  return spans;
}

// A large result is fresh memory, and faulting it in 4 KiB pages can cost more than computing it.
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
