// What the processor can do.
#pragma once

namespace onednn_ops::cpu {

enum Level { kBaseline, kAvx2, kAvx512, kFastBFloat16Pairs };

#ifdef __x86_64__

inline Level processor_level() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return kBaseline;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512dq"))
    return kAvx2;
  // AMD's cores multiply pairs as often as floats, and Intel's half as often or less.
  const bool pairs = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
  return pairs && __builtin_cpu_is("amd") ? kFastBFloat16Pairs : kAvx512;
}

#else

inline Level processor_level() { return kBaseline; }

#endif

}  // namespace onednn_ops::cpu
