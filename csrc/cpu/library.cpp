// A CPU library. Each instruction set has its own, so that the linker cannot hand an inline
// function that was compiled for one to the callers in another.
#include "common/exports.hpp"
#include "cpu/huge_pages.hpp"
#include "cpu/operators.hpp"
#include "cpu/simd/processor.hpp"

namespace onednn_ops::cpu {
namespace {

void run_all(const std::vector<Step>& steps, Context& context) {
  const auto solve = [&](const auto& problem) { run(problem, context.threads); };
  const auto multiply = [&](const Gemm& p, int32_t) { return solve(p), ONEDNN_OPS_ISA; };
  context.ran = run_steps(steps, ONEDNN_OPS_ISA, multiply, solve);
}

}  // namespace
}  // namespace onednn_ops::cpu

ONEDNN_OPS_EXPORT_RUN(onednn_ops::cpu::run_all)

void onednn_ops_prefer_huge_pages(void* data, int64_t bytes) {
  onednn_ops::cpu::prefer_huge_pages(data, bytes);
}

int32_t onednn_ops_cpu_level() { return onednn_ops::cpu::processor_level(); }
