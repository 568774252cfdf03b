// Intel's AMX: eight registers of 16 x 16 words, which hold float32 accumulators or pairs of
// bfloat16.
//
//   load<R>, store<R>   move a register, whose rows are `pitch` words apart in memory
//   stream<R>           a load that does not displace what L1 holds
//   add_products<S, L, R>   S += L x R, where L's rows and R's columns run along k. It takes
//                           subnormals for zero, as add_bfloat16_pairs does
#pragma once
#include <atomic>

#include "cpu/simd/lanes.hpp"

namespace onednn_ops::cpu {

inline constexpr int kAmxSide = 16;

#if defined(ONEDNN_OPS_AVX512) && defined(ONEDNN_OPS_AMX)

inline bool has_amx() { return processor_level() == kAmx; }

// The intrinsics would need compiler flags, and so one more library.
struct Amx {
  // Configures the thread's tile registers while it lives. torch reconfigures them between our
  // calls.
  struct Claim {
    Claim() {
      struct alignas(kCacheLine) {
        uint8_t palette = 1, reserved[15] = {};
        uint16_t row_bytes[16] = {};
        uint8_t rows[16] = {};
      } shapes;
      for (int i = 0; i < 8; ++i) shapes.row_bytes[i] = 4 * kAmxSide, shapes.rows[i] = kAmxSide;
      asm volatile("ldtilecfg %0" ::"m"(shapes));
    }
    Claim(const Claim&) = delete;
    ~Claim() { asm volatile("tilerelease"); }
  };

  template <int R>
  ONEDNN_OPS_INLINE static void zero() {
    asm volatile("tilezero %%tmm%c0" ::"i"(R));
  }
  template <int R>
  ONEDNN_OPS_INLINE static void load(const float* from, int64_t pitch) {
    asm volatile("tileloadd (%1,%2,4), %%tmm%c0" ::"i"(R), "r"(from), "r"(pitch) : "memory");
  }
  template <int R>
  ONEDNN_OPS_INLINE static void stream(const float* from, int64_t pitch) {
    asm volatile("tileloaddt1 (%1,%2,4), %%tmm%c0" ::"i"(R), "r"(from), "r"(pitch) : "memory");
  }
  template <int R>
  ONEDNN_OPS_INLINE static void store(float* to, int64_t pitch) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,4)" ::"i"(R), "r"(to), "r"(pitch) : "memory");
  }
  template <int S, int L, int R>
  ONEDNN_OPS_INLINE static void add_products() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(S), "i"(L), "i"(R));
  }
};

#else

#if ONEDNN_OPS_LANES == 16 && !defined(ONEDNN_OPS_AVX512)
// A test sets this to 1 in the 16-lane code that is compiled for AVX2. Each claim then adds 1.
extern "C" {
[[gnu::visibility("default")]] inline std::atomic<int64_t> onednn_ops_emulated_amx{0};
}
inline bool has_amx() { return onednn_ops_emulated_amx != 0; }
inline void note_claim() { ++onednn_ops_emulated_amx; }
#else
inline bool has_amx() { return false; }
inline void note_claim() {}
#endif

struct Amx {
  struct Claim {
    Claim() { note_claim(); }
  };

  template <int R>
  static void zero() {
    std::memset(registers[R], 0, sizeof(registers[R]));
  }
  template <int R>
  static void load(const float* from, int64_t pitch) {
    for (Vec& row : registers[R]) row = load_bits(from), from += pitch;
  }
  template <int R>
  static void stream(const float* from, int64_t pitch) {
    load<R>(from, pitch);
  }
  template <int R>
  static void store(float* to, int64_t pitch) {
    for (const Vec& row : registers[R]) cpu::store(to, row), to += pitch;
  }
  template <int S, int L, int R>
  static void add_products() {
    for (int k = 0; k < kLanes; ++k)
      for (int i = 0; i < kAmxSide; ++i)
        registers[S][i] = add_bfloat16_pairs(registers[S][i], Words{} + Words(registers[L][i])[k],
                                             Words(registers[R][k]));
  }

  static inline thread_local Vec registers[8][kAmxSide];
};

#endif

}  // namespace onednn_ops::cpu
