// The gradients of a product's epilogue: through the activation, and of the bias.
#include "cpu/operators.hpp"
#include "cpu/sums.hpp"
#include "cpu/threads.hpp"

namespace onednn_ops::cpu {

void run(const EltwiseBackward& p, Context& context) {
  constexpr int64_t kRunsPerTask = int64_t(kSerialWork) / kRun;
  const int64_t runs_per_row = ceil_div(p.cols, kRun), runs = p.rows * runs_per_row;
  prefer_huge_pages(p.out, p.rows * p.cols);
  run_tasks(context.threads, ceil_div(runs, kRunsPerTask), [&](int64_t task) {
    for (int64_t run = task * kRunsPerTask; run < lesser(runs, (task + 1) * kRunsPerTask); ++run) {
      const int64_t row = run / runs_per_row, first = run % runs_per_row * kRun;
      for_each_run(lesser<int64_t>(kRun, p.cols - first), [&](int col, auto length) {
        eltwise_backward_run<length>(p, row, first + col);
      });
    }
  });
  context.ran = ONEDNN_OPS_ISA;
}

void run(const GroupSums& p, Context& context) {
  const auto spans = spans_of(p.groups, p.groups.count, p.rows);
  const int64_t strips = ceil_div(p.cols, kRun);
  const int threads = double(p.rows) * p.cols < kSerialWork ? 1 : context.threads;
  run_tasks(threads, p.groups.count * strips, [&](int64_t task) {
    const int64_t group = task / strips, first = task % strips * kRun;
    const int cols = lesser<int64_t>(kRun, p.cols - first);
    for_each_run(cols, [&](int col, auto length) {
      float sums[length] = {};
      add_rows(p, spans[group], 1, first + col, sums);
      store_run(p.out, offset_of(p.out, 0, group, first + col), cols - col, sums);
    });
  });
  context.ran = ONEDNN_OPS_ISA;
}

}  // namespace onednn_ops::cpu
