// A stable counting sort by expert. Each work-group has one chunk of the slots. CountKernel
// counts each chunk's slots by expert, and PlaceKernel turns all the counts into its chunk's rows.
// A lone chunk is counted by PlaceKernel itself, which saves decoding a launch.
#pragma once
#include "common/moe.hpp"
#include "sycl/local_memory.hpp"
#include "sycl/ops/moe_launch.hpp"

namespace onednn_ops::gpu {

class Chunk : SortShape {
 public:
  using Window = int32_t[kWindow];
  const int32_t id, index, slots, length, begin, end;

  ONEDNN_OPS_INLINE Chunk(const SortSlots& p, sycl::nd_item<1> item)
      : id(item.get_local_id(0)),
        index(item.get_group(0)),
        slots(p.tokens * p.top_k),
        length(ceil_div(slots, p.chunks)),
        begin(min(index * length, slots)),
        end(min(begin + length, slots)),
        p_(p),
        item_(item) {}

  ONEDNN_OPS_INLINE int32_t expert_at(int32_t slot) const {
    if (slot >= end) return kSkipped;
    const Division<int32_t> place = divide(slot, p_.top_k);
    return expert_of(p_, place.quotient, place.remainder);
  }

  ONEDNN_OPS_INLINE static bool in_window(int32_t expert, int32_t first) {
    return expert >= first && expert - first < kWindow;
  }

  ONEDNN_OPS_INLINE static void increment(int32_t& counter) {
    sycl::atomic_ref<int32_t, sycl::memory_order::relaxed, sycl::memory_scope::work_group,
                     sycl::access::address_space::local_space>(counter)
        .fetch_add(1);
  }

  ONEDNN_OPS_INLINE void barrier() const { sycl::group_barrier(item_.get_group()); }

  ONEDNN_OPS_INLINE void count(int32_t first_expert, Window& counts) const {
    for (int i = id; i < kWindow; i += kWorkItems) counts[i] = 0;
    barrier();
    for (int32_t slot = begin + id; slot < end; slot += kWorkItems) {
      const int32_t expert = expert_at(slot);
      if (in_window(expert, first_expert)) increment(counts[expert - first_expert]);
    }
    barrier();
  }

 private:
  const SortSlots& p_;
  const sycl::nd_item<1> item_;
};

struct CountKernel {
  using S = SortShape;
  SortSlots p;

  [[sycl::reqd_work_group_size(S::kWorkItems)]] void operator()(sycl::nd_item<1> item) const {
    auto& counts = local_memory<Chunk::Window>(item);
    const Chunk chunk(p, item);
    for (int32_t first = 0; first < p.experts; first += S::kWindow) {
      chunk.count(first, counts);
      for (int i = chunk.id; i < min(S::kWindow, p.experts - first); i += S::kWorkItems)
        p.counts[int64_t{chunk.index} * p.experts + first + i] = counts[i];
    }
  }
};

struct PlaceKernel {
  using S = SortShape;
  struct alignas(16) Local {
    int32_t experts[S::kWorkItems];
    Chunk::Window next_rows;
  };
  SortSlots p;

  [[sycl::reqd_work_group_size(S::kWorkItems)]] void operator()(sycl::nd_item<1> item) const {
    Local& local = local_memory<Local>(item);
    const Chunk chunk(p, item);
    int32_t rows = 0;
    for (int32_t first = 0; first < max(p.experts, 1); first += S::kWindow) {
      if (p.chunks == 1) chunk.count(first, local.next_rows);
      for (int i = 0; i < min(S::kWindow, p.experts - first); i += S::kWorkItems)
        rows =
            find_first_rows(chunk, item, first + i + chunk.id, rows, local.next_rows[i + chunk.id]);
      for (int32_t slot = chunk.begin; slot < chunk.end; slot += S::kWorkItems)
        place(chunk, slot, first, local);
      chunk.barrier();
    }
    for (int32_t row = max(chunk.begin, rows) + chunk.id; row < chunk.end; row += S::kWorkItems)
      p.token_of_row[row] = 0;
  }

  // Each work-item has an expert. `rows` are those of the experts before, and then with these.
  ONEDNN_OPS_INLINE int32_t find_first_rows(const Chunk& chunk, sycl::nd_item<1> item,
                                            int32_t expert, int32_t rows, int32_t& next_row) const {
    int32_t total = p.chunks == 1 ? next_row : 0, earlier = 0;
    if (p.chunks > 1 && expert < p.experts) {
#pragma unroll 16
      for (int32_t other = 0; other < p.chunks; ++other) {
        const int32_t count = p.counts[int64_t{other} * p.experts + expert];
        total += count;
        earlier += other < chunk.index ? count : 0;
      }
    }
    const int32_t end =
        rows + sycl::inclusive_scan_over_group(item.get_group(), total, sycl::plus<int32_t>());
    next_row = end - total + earlier;
    if (chunk.index == 0 && expert < p.experts) p.ends[expert] = end;
    return sycl::group_broadcast(item.get_group(), end, S::kWorkItems - 1);
  }

  // Gives rows to the kWorkItems slots from `first_slot`, as far as their experts are in the
  // window.
  ONEDNN_OPS_INLINE void place(const Chunk& chunk, int32_t first_slot, int32_t first_expert,
                               Local& local) const {
    const int32_t slot = first_slot + chunk.id, expert = chunk.expert_at(slot);
    const bool placed = Chunk::in_window(expert, first_expert);
    local.experts[chunk.id] = expert;
    chunk.barrier();
    if (placed) {
      int32_t row = local.next_rows[expert - first_expert];
      for (int four = 0; four < chunk.id; four += 4)
#pragma unroll
        for (int i = four; i < four + 4; ++i) row += (local.experts[i] == expert) & (i < chunk.id);
      p.row_of_slot[slot] = row;
      p.token_of_row[row] = divide(slot, p.top_k).quotient;
    } else if (expert == kSkipped && slot < chunk.end) {
      p.row_of_slot[slot] = kSkipped;
    }
    chunk.barrier();
    if (placed) Chunk::increment(local.next_rows[expert - first_expert]);
  }
};

}  // namespace onednn_ops::gpu
