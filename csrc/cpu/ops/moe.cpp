// An MoE layer's steps around its products.
#include "common/moe.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "cpu/huge_pages.hpp"
#include "cpu/operators.hpp"
#include "cpu/ops/vectors.hpp"

namespace onednn_ops::cpu {

// One thread: it is a few instructions for each row of a GEMM.
void run(const SortSlots& p, int) {
  const int32_t slots = p.tokens * p.top_k;
  std::fill_n(p.ends, p.experts, 0);
  for (int32_t token = 0, slot = 0; token < p.tokens; ++token)
    for (int32_t choice = 0; choice < p.top_k; ++choice, ++slot)
      if ((p.row_of_slot[slot] = expert_of(p, token, choice)) != kSkipped)
        ++p.ends[p.row_of_slot[slot]];

  // Each end starts at its group's first row, and moves on with every row that is given out.
  int32_t rows = 0;
  for (int32_t expert = 0; expert < p.experts; ++expert)
    rows += std::exchange(p.ends[expert], rows);
  for (int32_t slot = 0; slot < slots; ++slot) {
    int32_t& row = p.row_of_slot[slot];
    if (row == kSkipped) continue;
    row = p.ends[row]++;
    p.token_of_row[row] = slot / p.top_k;
  }
  std::fill_n(p.token_of_row + rows, slots - rows, 0);
}

void run(const Gather& p, int threads) {
  prefer_huge_pages(p.out, p.rows * p.cols);
  share_vectors(threads, p.rows, p.cols, 1,
                [&](int64_t row, int64_t col, auto length) { gather_vector<length>(p, row, col); });
}

void run(const Permute& p, int threads) {
  prefer_huge_pages(p.out, p.tokens * p.top_k * p.cols);
  share_vectors(threads, p.tokens, p.cols, p.top_k, [&](int64_t token, int64_t col, auto length) {
    permute_vector<length>(p, token, col);
  });
}

void run(const Combine& p, int threads) {
  prefer_huge_pages(p.out, p.tokens * p.cols);
  share_vectors(threads, p.tokens, p.cols, p.top_k, [&](int64_t token, int64_t col, auto length) {
    combine_vector<length>(p, token, col);
  });
}

void run(const GateBackward& p, int threads) {
  const int64_t slots = p.tokens * p.top_k;
  const int64_t slots_per_task = ceil_div(int64_t(kSerialWork), p.cols + kVector);
  prefer_huge_pages(p.grad_pre_activation, slots * p.grad_pre_activation.row_stride);
  run_tasks(threads, ceil_div(slots, slots_per_task), [&](int64_t task) {
    for (int64_t i = task * slots_per_task; i < min(slots, (task + 1) * slots_per_task); ++i) {
      const SlotBackward<> slot(p, i);
      float terms[kVector] = {};
      if (!slot.skipped()) {
        for_each_vector(p.cols,
                        [&](int64_t col, auto length) { slot.run(col, vector_at<length>(terms)); });
        if (slot.has_bias_terms())
          for_each_vector(p.out_cols, [&, expert = slot.find_expert()](int64_t col, auto length) {
            slot.add_bias_terms(expert, col, vector_at<length>(terms));
          });
      }
      slot.finish(std::accumulate(terms, terms + kVector, 0.f));
    }
  });
}

}  // namespace onednn_ops::cpu
