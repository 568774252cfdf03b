// Hopper's matrix instruction: a warp group adds a 64x16 by 16xN GEMM, from local memory.
// Work-item t holds, of each 8 columns j, accumulators[4j] and accumulators[4j + 1] in row t / 32 *
// 16 + t % 32 / 4 from column t % 4 * 2, and accumulators[4j + 2] and accumulators[4j + 3] eight
// rows below.
#pragma once
#include "sycl/gemm/hopper/shapes.hpp"

namespace onednn_ops::gpu::hopper::wgmma {

// An operand in swizzled lines that run along k, or else along its side in blocks of 64 lines.
template <bool DenseK>
struct Operand {
  uint32_t address;

  // The descriptor of k in [16 * slice, 16 * slice + 16).
  ONEDNN_OPS_INLINE uint64_t descriptor(int slice) const {
    constexpr uint64_t kSwizzle128 = 1, kEightLines = 8 * kLineBytes / 16;
    constexpr uint64_t kNextBlock = DenseK ? 1 : kLine * kLineBytes / 16;
    constexpr uint32_t kSlice = (DenseK ? 16 * 2 : 16 * kLineBytes) / 16;
    const uint32_t low = (kNextBlock << 16 | (address & 0x3ffff) / 16) + slice * kSlice;
    return kSwizzle128 << 62 | kEightLines << 32 | low;
  }
};

ONEDNN_OPS_INLINE void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
ONEDNN_OPS_INLINE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
ONEDNN_OPS_INLINE void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving uses of the accumulators across a fence or a wait.
template <int N>
ONEDNN_OPS_INLINE void pin(float (&acc)[N]) {
#pragma unroll
  for (float& sum : acc) asm volatile("" : "+f"(sum)::"memory");
}

template <int N>
ONEDNN_OPS_INLINE void pin(uint32_t (&fragments)[N][4]) {
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) asm volatile("" : "+r"(fragments[i / 4][i % 4])::"memory");
}

// clang-format off
#define SUMS_4(i) "+f"(acc[i]), "+f"(acc[i + 1]), "+f"(acc[i + 2]), "+f"(acc[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_64_COLS SUMS_16(0), SUMS_16(16)
#define SUMS_128_COLS SUMS_64_COLS, SUMS_16(32), SUMS_16(48)
#define SUMS_256_COLS SUMS_128_COLS, SUMS_16(64), SUMS_16(80), SUMS_16(96), SUMS_16(112)
#define TEN(tens) "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, " \
                  "%" #tens "5, %" #tens "6, %" #tens "7, %" #tens "8, %" #tens "9, "
#define FIRST_30 TEN() TEN(1) TEN(2)
#define FIRST_60 FIRST_30 TEN(3) TEN(4) TEN(5)
#define NAMES_64_COLS FIRST_30 "%30, %31"
#define NAMES_128_COLS FIRST_60 "%60, %61, %62, %63"
#define NAMES_256_COLS FIRST_60 TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) \
                       "%120, %121, %122, %123, %124, %125, %126, %127"
#define FROM_MEMORY(cols, type)                                                               \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %[keep], 0;\n"                           \
               "wgmma.mma_async.sync.aligned.m64n" #cols "k16.f32." type "." type             \
               " {" NAMES_##cols##_COLS "}, %[a], %[b], keep, 1, 1, %[flip_a], %[flip_b]; }"  \
               : SUMS_##cols##_COLS                                                           \
               : [a] "l"(a.descriptor(slice)), [b] "l"(b.descriptor(slice)),                  \
                 [keep] "r"(int{keep}), [flip_a] "n"(int{!ADenseK}), [flip_b] "n"(int{!BDenseK}))
#define FROM_REGISTERS(cols, type)                                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #cols "k16.f32." type "." type             \
               " {" NAMES_##cols##_COLS "}, {%[a0], %[a1], %[a2], %[a3]}, %[b], 1, 1, 1, 0;"  \
               : SUMS_##cols##_COLS                                                           \
               : [a0] "r"(a[0]), [a1] "r"(a[1]), [a2] "r"(a[2]), [a3] "r"(a[3]),              \
                 [b] "l"(b.descriptor(slice)))
#define WGMMA_IF(form, cols)                                           \
  if constexpr (Cols == cols && Type == kBFloat16) form(cols, "bf16"); \
  if constexpr (Cols == cols && Type == kFloat16) form(cols, "f16")
// clang-format on

// Works on the first Cols columns. Unless `keep`, the accumulators start from zero.
template <int Cols, int32_t Type, int N, bool ADenseK, bool BDenseK>
ONEDNN_OPS_INLINE void multiply(float (&acc)[N], Operand<ADenseK> a, Operand<BDenseK> b, int slice,
                                bool keep) {
  static_assert((Cols == 64 || Cols == 128 || Cols == 256) && Cols <= 2 * N);
  WGMMA_IF(FROM_MEMORY, 64);
  WGMMA_IF(FROM_MEMORY, 128);
  WGMMA_IF(FROM_MEMORY, 256);
}

// `a` is laid out as the first 16 columns of the accumulators are, in pairs.
template <int Cols, int32_t Type, int N>
ONEDNN_OPS_INLINE void multiply(float (&acc)[N], const uint32_t (&a)[4], Operand<true> b,
                                int slice) {
  static_assert((Cols == 64 || Cols == 128 || Cols == 256) && Cols <= 2 * N);
  WGMMA_IF(FROM_REGISTERS, 64);
  WGMMA_IF(FROM_REGISTERS, 128);
  WGMMA_IF(FROM_REGISTERS, 256);
}

#undef WGMMA_IF
#undef FROM_REGISTERS
#undef FROM_MEMORY
#undef NAMES_256_COLS
#undef NAMES_128_COLS
#undef NAMES_64_COLS
#undef FIRST_60
#undef FIRST_30
#undef TEN
#undef SUMS_256_COLS
#undef SUMS_128_COLS
#undef SUMS_64_COLS
#undef SUMS_16
#undef SUMS_4

}  // namespace onednn_ops::gpu::hopper::wgmma
