// Each group's share of the ragged dimension, which the host reads before it deals out the work.
#pragma once
#include <vector>

#include "common/tiles.hpp"

namespace onednn_ops::cpu {

// The spans of the first `count` groups, in order and apart, whatever ends are stored.
inline std::vector<Span<int64_t>> spans_of(const Groups& groups, int64_t count, int64_t size) {
  std::vector<Span<int64_t>> spans(count);
  for (int64_t group = 0, begin = 0; group < count; ++group) {
    spans[group] = {begin, max(begin, stored_end(groups, group, size))};
    begin = spans[group].end;
  }
  return spans;
}

}  // namespace onednn_ops::cpu
