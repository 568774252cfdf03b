// The gradients of a GEMM's epilogue: through the activation, and of the bias.
#include "common/gradients.hpp"
#include "cpu/huge_pages.hpp"
#include "cpu/operators.hpp"
#include "cpu/ops/vectors.hpp"
#include "cpu/spans.hpp"

namespace onednn_ops::cpu {

void run(const EltwiseBackward& p, int threads) {
  prefer_huge_pages(p.out, p.rows * p.cols);
  share_vectors(threads, p.rows, p.cols, 1, [&](int64_t row, int64_t col, auto length) {
    eltwise_backward_vector<length>(p, row, col);
  });
}

void run(const GroupSums& p, int threads) {
  const auto spans = spans_of(p.groups, p.groups.count, p.rows);
  const int64_t strips = ceil_div(p.cols, kVector);
  if (double(p.rows) * p.cols < kSerialWork) threads = 1;
  run_tasks(threads, p.groups.count * strips, [&](int64_t task) {
    const int64_t group = task / strips, first = task % strips * kVector;
    const int cols = min<int64_t>(kVector, p.cols - first);
    for_each_vector(cols, [&](int col, auto length) {
      float sums[length] = {};
      add_rows(p, spans[group], 1, first + col, sums);
      store_vector(p.out, offset_of(p.out, 0, group, first + col), cols - col, sums);
    });
  });
}

}  // namespace onednn_ops::cpu
