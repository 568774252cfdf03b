// A CPU library. Each instruction set has its own, so that the linker cannot hand an inline
// function that was compiled for one to the callers in another.
#include "common/exports.hpp"
#include "cpu/operators.hpp"

ONEDNN_OPS_EXPORT_ALL(onednn_ops::cpu::run)

int32_t onednn_ops_cpu_level() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                 __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")
             ? 2
             : 1;
#else
  return 0;
#endif
}
