// Exports the C ABI, walks a program's steps, and keeps exceptions from crossing the ABI.
#pragma once
#include <exception>
#include <string>
#include <type_traits>
#include <vector>

#include "common/base.hpp"

namespace onednn_ops {

template <class Body>
const char* guarded(Body body) noexcept {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

inline std::vector<Step> with_arguments(const OnednnOpsProgram& program, const int64_t* arguments) {
  std::vector<Step> steps(program.steps, program.steps + program.step_count);
  for (int i = 0; i < program.patch_count; ++i) {
    const OnednnOpsPatch patch = program.patches[i];
    const auto add = [&](auto field) {
      char* const at = reinterpret_cast<char*>(steps.data()) + patch.at;
      __builtin_memcpy(&field, at, sizeof(field));
      field += patch.factor * arguments[patch.argument];
      __builtin_memcpy(at, &field, sizeof(field));
    };
    patch.bytes == 4 ? add(uint32_t{}) : add(uint64_t{});
  }
  for (Step& step : steps)
    if (GroupSums& p = step.problem.group_sums; step.kind == kKindGroupSums)
      p.groups.step = ceil_div(p.rows, p.groups.count);
  return steps;
}

// Calls `multiply(gemm, shape)`, which names what ran, or `solve(problem)`, for each step.
// Returns the products' different names, joined by "+", or `name` if there is no GEMM.
template <class Multiply, class Solve>
const char* run_steps(const std::vector<Step>& steps, const char* name, Multiply multiply,
                      Solve solve) {
  thread_local std::string names;
  names.clear();
  for (const Step& step : steps) {
    const auto run = [&](const auto& problem) {
      if constexpr (std::is_same_v<decltype(problem), const Gemm&>) {
        const char* const ran = multiply(problem, step.shape);
        if (names.find(ran) == names.npos) names.append(names.empty() ? "" : "+").append(ran);
      } else {
        solve(problem);
      }
    };
#define ONEDNN_OPS_RUN_IF(Type, member) \
  if (step.kind == kKind##Type) run(step.problem.member);
    ONEDNN_OPS_PROBLEMS(ONEDNN_OPS_RUN_IF)
  }
  return names.empty() ? name : names.c_str();
}

}  // namespace onednn_ops

#define ONEDNN_OPS_EXPORT_VERSION \
  int32_t onednn_ops_abi_version() { return ONEDNN_OPS_ABI_VERSION; }

// `run(steps, context)`
#define ONEDNN_OPS_EXPORT_RUN(run)                                                      \
  ONEDNN_OPS_EXPORT_VERSION                                                             \
  const char* onednn_ops_run(const OnednnOpsProgram* program, const int64_t* arguments, \
                             OnednnOpsContext* context) {                               \
    return onednn_ops::guarded(                                                         \
        [&] { run(onednn_ops::with_arguments(*program, arguments), *context); });       \
  }
