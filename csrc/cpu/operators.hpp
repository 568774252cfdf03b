// The CPU kernel for each kind of problem.
#pragma once
#include "common/base.hpp"

namespace onednn_ops::cpu {

#define ONEDNN_OPS_DECLARE_RUN(Type, member) void run(const Type&, int threads);
ONEDNN_OPS_PROBLEMS(ONEDNN_OPS_DECLARE_RUN)

}  // namespace onednn_ops::cpu
