// Exports the C ABI's operators, and keeps exceptions from crossing it.
#pragma once
#include <exception>
#include <string>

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

}  // namespace onednn_ops

#define ONEDNN_OPS_EXPORT(name, Problem, run)                           \
  const char* name(const Problem* problem, OnednnOpsContext* context) { \
    return onednn_ops::guarded([&] { run(*problem, *context); });       \
  }

// `run(problem, context)` solves each kind of problem.
#define ONEDNN_OPS_EXPORT_PRODUCT(run)                                \
  int32_t onednn_ops_abi_version() { return ONEDNN_OPS_ABI_VERSION; } \
  ONEDNN_OPS_EXPORT(onednn_ops_product, OnednnOpsProduct, run)

#define ONEDNN_OPS_EXPORT_ALL(run)                                              \
  ONEDNN_OPS_EXPORT_PRODUCT(run)                                                \
  ONEDNN_OPS_EXPORT(onednn_ops_eltwise_backward, OnednnOpsEltwiseBackward, run) \
  ONEDNN_OPS_EXPORT(onednn_ops_group_sums, OnednnOpsGroupSums, run)
