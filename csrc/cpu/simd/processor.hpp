// What the processor can do.
#pragma once

// Older compilers come with assemblers that do not know AMX.
#if defined(__x86_64__) && defined(__linux__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define ONEDNN_OPS_AMX
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace onednn_ops::cpu {

enum Level { kBaseline, kAvx2, kAvx512, kFastBFloat16Pairs, kAmx };

#ifdef ONEDNN_OPS_AMX

// Linux gives a process AMX's registers only on request, and may refuse. The request raises the
// least size of the process's signal stacks, as it does when torch makes it.
inline bool request_amx() {
  constexpr unsigned kTilesAndBFloat16 = 1 << 24 | 1 << 22;
  constexpr long kRequestState = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
         (edx & kTilesAndBFloat16) == kTilesAndBFloat16 &&
         syscall(SYS_arch_prctl, kRequestState, kTileData) == 0;
}

#else

inline bool request_amx() { return false; }

#endif

#ifdef __x86_64__

inline Level find_level() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return kBaseline;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512dq"))
    return kAvx2;
  if (request_amx()) return kAmx;
  // AMD's cores multiply pairs as often as floats, and Intel's half as often or less.
  const bool pairs = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
  return pairs && __builtin_cpu_is("amd") ? kFastBFloat16Pairs : kAvx512;
}

#else

inline Level find_level() { return kBaseline; }

#endif

inline Level processor_level() {
  static const Level level = find_level();
  return level;
}

}  // namespace onednn_ops::cpu
