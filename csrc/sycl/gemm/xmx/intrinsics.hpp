// Intel's matrix and block instructions, as SPIR-V, or as inline virtual ISA where SPIR-V has only
// a slower form.
#pragma once
#include <sycl/ext/intel/experimental/grf_size_properties.hpp>
#include <sycl/sycl.hpp>

#include "common/formats.hpp"
#include "sycl/gemm/xmx/fragments.hpp"
#include "sycl/gemm/xmx/surface.hpp"
#include "sycl/gemm/xmx/visa.hpp"

#define LOCAL __attribute__((opencl_local))
#define GLOBAL __attribute__((opencl_global))

#ifdef __SYCL_DEVICE_ONLY__
// The SPIR-V translator turns calls to these global names into instructions.
#define BUILTIN SYCL_EXTERNAL __attribute__((convergent))
#define XMX onednn_ops::gpu::xmx
#define BLOCK int element_bytes, int block_cols, int block_rows, int blocks
#define REGION int width, int height, int pitch, XMX::Coordinate at
BUILTIN void __spirv_Subgroup2DBlockLoadTransformINTEL(BLOCK, const void* base, REGION, void* to);
BUILTIN XMX::Accumulators __spirv_SubgroupMatrixMultiplyAccumulateINTEL(int k, XMX::Halves,
                                                                        XMX::Pairs,
                                                                        XMX::Accumulators,
                                                                        int types);
BUILTIN XMX::IntegerAccumulators __spirv_SubgroupMatrixMultiplyAccumulateINTEL(
    int k, XMX::Halves, XMX::Pairs, XMX::IntegerAccumulators, int types);
// For 8 lanes these are OpenCL's built-ins. Arrow Lake-H's driver is denied the SPIR-V extension,
// and ends the process when it meets it.
BUILTIN XMX::Accumulators intel_sub_group_bf16_bf16_matrix_mad_k16(XMX::Pairs, XMX::Pairs,
                                                                   XMX::Accumulators);
BUILTIN XMX::Accumulators intel_sub_group_f16_f16_matrix_mad_k16(XMX::Pairs, XMX::Pairs,
                                                                 XMX::Accumulators);
BUILTIN XMX::IntegerAccumulators intel_sub_group_i8_i8_matrix_mad_k32(XMX::Pairs, XMX::Pairs,
                                                                      XMX::IntegerAccumulators);
// SYCL's headers have block reads and writes of local memory only from 2025.2 on.
BUILTIN XMX::Halves __spirv_SubgroupBlockReadINTEL_Rshort8(const LOCAL uint16_t*);
BUILTIN XMX::Pairs __spirv_SubgroupBlockReadINTEL_Rint8(const LOCAL uint32_t*);
BUILTIN void __spirv_SubgroupBlockWriteINTEL(LOCAL uint32_t*, XMX::Pairs);
BUILTIN void __spirv_SubgroupBlockWriteINTEL(GLOBAL uint32_t*, uint32_t);
BUILTIN void __spirv_SubgroupBlockWriteINTEL(GLOBAL uint16_t*, uint16_t);
BUILTIN void __spirv_SubgroupBlockWriteINTEL(GLOBAL uint16_t*, XMX::VectorOf<uint16_t, 2>);
BUILTIN void __spirv_SubgroupBlockWriteINTEL(GLOBAL uint16_t*, XMX::VectorOf<uint16_t, 4>);
SYCL_EXTERNAL uint16_t __spirv_ConvertFToBF16INTEL(float) noexcept;
// This one is the GPU compiler's own, since SPIR-V's plain prefetch passes over the L1 cache.
extern "C" SYCL_EXTERNAL void __builtin_IB_lsc_prefetch_global_uchar(const GLOBAL uint8_t*,
                                                                     int offset, int caches);
BUILTIN void __spirv_ControlBarrierArriveINTEL(int execution, int memory, int semantics);
BUILTIN void __spirv_ControlBarrierWaitINTEL(int execution, int memory, int semantics);
#undef REGION
#undef BLOCK
#undef XMX
#undef BUILTIN
#define ON_DEVICE(...) __VA_ARGS__
#else
#define ON_DEVICE(...) __builtin_trap()
#endif

namespace onednn_ops::gpu::xmx::isa {

ONEDNN_OPS_INLINE uint32_t local_address(const void* local) {
  ON_DEVICE(return std::uintptr_t((const LOCAL void*)local));
}

template <class S>
auto properties() {
  namespace syclex = sycl::ext::oneapi::experimental;
  return syclex::properties{sycl::ext::intel::experimental::grf_size<S::kRegisters>,
                            syclex::sub_group_size<S::kLanes>,
                            syclex::work_group_size<S::kWorkItems>};
}

// a * b + c, for 16 lanes. The accumulators of signed bytes wrap.
template <int32_t Type>
ONEDNN_OPS_INLINE Accumulators multiply_add(Halves a, Pairs b, Accumulators c) {
  ON_DEVICE(return __spirv_SubgroupMatrixMultiplyAccumulateINTEL(
      kFragmentK, a, b, c, Type == kBFloat16 ? 0x3000 : 0xc00));
}

template <int32_t Type>
ONEDNN_OPS_INLINE IntegerAccumulators multiply_add(Halves a, Pairs b, IntegerAccumulators c) {
  static_assert(Type == kInt8);
  ON_DEVICE(return __spirv_SubgroupMatrixMultiplyAccumulateINTEL(2 * kFragmentK, a, b, c, 0x33));
}

// The same for 8 lanes.
template <int32_t Type>
ONEDNN_OPS_INLINE Accumulators multiply_add(Pairs a, Pairs b, Accumulators c) {
  if constexpr (Type == kBFloat16)
    ON_DEVICE(return intel_sub_group_bf16_bf16_matrix_mad_k16(a, b, c));
  else
    ON_DEVICE(return intel_sub_group_f16_f16_matrix_mad_k16(a, b, c));
}

template <int32_t Type>
ONEDNN_OPS_INLINE IntegerAccumulators multiply_add(Pairs a, Pairs b, IntegerAccumulators c) {
  static_assert(Type == kInt8);
  ON_DEVICE(return intel_sub_group_i8_i8_matrix_mad_k32(a, b, c));
}

template <int32_t Type>
ONEDNN_OPS_INLINE uint16_t round(float value) {
  if constexpr (Type == kBFloat16) ON_DEVICE(return __spirv_ConvertFToBF16INTEL(value));
  Float16 rounded;
  narrow(value, rounded);
  return rounded.bits;
}

// Each lane's own byte, into the L1 and L3 caches. It must exist, or the page may fault.
ONEDNN_OPS_INLINE void prefetch(const char* byte) {
  ON_DEVICE(__builtin_IB_lsc_prefetch_global_uchar((const GLOBAL uint8_t*)byte, 0, 4));
}

// 32 rows of one or two times 16 elements, as [16 columns][16 rows], with the rows in pairs.
template <int Blocks>
ONEDNN_OPS_INLINE void load_paired(Surface s, Coordinate at, Pairs (&to)[Blocks][2]) {
  ON_DEVICE(__spirv_Subgroup2DBlockLoadTransformINTEL(2, 16, 32, Blocks, s.base, s.width, s.height,
                                                      s.pitch, at, to));
}

// SPIR-V's block read fills 4 registers a message, and these fill 8. A message takes its address
// from the start of a register, and the compiler does not move an operand there: hence AT.
//
// For 16 lanes, 8 fragments in a row. Component i of lane l is a fragment's element 16 * i + l.
ONEDNN_OPS_INLINE void load_local(const void* local, Halves (&to)[8]) {
  using Two = short __attribute__((ext_vector_type(16)));
  Two twos[4] = {};
#ifdef __SYCL_DEVICE_ONLY__
  asm volatile(
      "{\n"
      ".decl AT v_type=G type=ud num_elts=1 align=GRF\n"
      "mov (M1_NM, 1) AT(0,0)<1> %4(0,0)<0;1,0>\n"
      "lsc_load.slm (M1_NM, 1) %0:d64x64t flat[AT]:a32\n"
      "lsc_load.slm (M1_NM, 1) %1:d64x64t flat[AT+512]:a32\n"
      "lsc_load.slm (M1_NM, 1) %2:d64x64t flat[AT+1024]:a32\n"
      "lsc_load.slm (M1_NM, 1) %3:d64x64t flat[AT+1536]:a32\n"
      "}\n"
      : "=rw"(twos[0]), "=rw"(twos[1]), "=rw"(twos[2]), "=rw"(twos[3])
      : "rw.u"(local_address(local))
      : "memory");
#endif
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    to[2 * i] = twos[i].lo;
    to[2 * i + 1] = twos[i].hi;
  }
}

// For 16 lanes, one fragment: Halves or Pairs.
template <class T>
ONEDNN_OPS_INLINE T load_fragment(const uint32_t* local) {
  if constexpr (sizeof(T) == sizeof(Halves))
    ON_DEVICE(return __spirv_SubgroupBlockReadINTEL_Rshort8((const LOCAL uint16_t*)local));
  else
    ON_DEVICE(return __spirv_SubgroupBlockReadINTEL_Rint8((const LOCAL uint32_t*)local));
}

// For 8 lanes, two fragments: at `local + ahead`, and `apart` further on. Component i of lane l
// is a fragment's word 8 * i + l. Xe-HPG's messages have no offset of their own, so one addition
// makes both addresses, from those of the first two lanes.
// A constant `ahead` is an immediate.
template <class Ahead>
ONEDNN_OPS_INLINE void load_local(const uint32_t* local, Ahead ahead, int apart, Pairs& first,
                                  Pairs& second) {
#ifdef __SYCL_DEVICE_ONLY__
  const uint32_t lane = sycl::ext::oneapi::this_work_item::get_sub_group().get_local_linear_id();
#define LOAD_TWO(region, operand)                              \
  asm volatile(                                                \
      "{\n"                                                    \
      ".decl AT v_type=G type=ud num_elts=16 align=GRF\n"      \
      ".decl AT2 v_type=G type=ud num_elts=8 alias=<AT, 32>\n" \
      "add (M1_NM, 16) AT(0,0)<1> %2(0,0)<1;8,0> %3" region    \
      "\n"                                                     \
      "lsc_load.slm (M1_NM, 1) %0:d64x32t flat[AT]:a32\n"      \
      "lsc_load.slm (M1_NM, 1) %1:d64x32t flat[AT2]:a32\n"     \
      "}\n"                                                    \
      : "=rw"(first), "=rw"(second)                            \
      : "rw"(local_address(local) + 4 * apart * lane), operand \
      : "memory")
  if constexpr (std::is_class_v<Ahead>)
    LOAD_TWO(":d", "P"(4 * Ahead::value));
  else
    LOAD_TWO("(0,0)<0;1,0>", "rw.u"(4 * ahead));
#undef LOAD_TWO
#endif
}

// Two such addresses, which keep their registers, so that no load waits for another to free one.
using LocalCursor = int __attribute__((ext_vector_type(2)));
ONEDNN_OPS_INLINE LocalCursor local_cursor(const uint32_t* local, int apart) {
  return {int(local_address(local)), int(local_address(local + apart))};
}

ONEDNN_OPS_INLINE void move(LocalCursor& cursor, int words) {
#ifdef __SYCL_DEVICE_ONLY__
  asm volatile("add (M1_NM, 16) %0(0,0)<1> %0(0,0)<1;1,0> %1(0,0)<0;1,0>\n"
               : "+rw"(cursor)
               : "rw.u"(4 * words));
#endif
}

template <int Which>
ONEDNN_OPS_INLINE Pairs load_local(LocalCursor cursor) {
  Pairs to = {};
#ifdef __SYCL_DEVICE_ONLY__
#define LOAD_FROM(byte)                                        \
  asm volatile(                                                \
      "{\n"                                                    \
      ".decl AT v_type=G type=ud num_elts=8 alias=<%1, " #byte \
      ">\n"                                                    \
      "lsc_load.slm (M1_NM, 1) %0:d64x32t flat[AT]:a32\n"      \
      "}\n"                                                    \
      : "=rw"(to)                                              \
      : "rw"(cursor)                                           \
      : "memory")
  if constexpr (Which == 0) LOAD_FROM(0);
  if constexpr (Which == 1) LOAD_FROM(32);
#undef LOAD_FROM
#endif
  return to;
}

// Xe-HPG has no 64-bit addition. The compiler keeps a pointer's halves apart, and joins them for
// each load. A cursor keeps them joined, as a message takes them. All 8 lanes must take part.
ONEDNN_OPS_INLINE Cursor cursor(uint32_t low, uint32_t high) {
  Cursor to = {};
#ifdef __SYCL_DEVICE_ONLY__
  asm volatile(
      "{\n"
      ".decl TO v_type=G type=ud num_elts=16 alias=<%0, 0>\n"
      "mov (M1_NM, 8) TO(0,0)<2> %1(0,0)<1;1,0>\n"
      "mov (M1_NM, 8) TO(0,1)<2> %2(0,0)<1;1,0>\n"
      "}\n"
      : "=rw"(to)
      : "rw"(low), "rw"(high));
#endif
  return to;
}

// Adds the same `bytes` to each lane's low half, with no carry, and loads Words or Pairs there.
template <class T>
ONEDNN_OPS_INLINE T load_next(Cursor& at, uint32_t bytes) {
  T to = {};
#ifdef __SYCL_DEVICE_ONLY__
  asm volatile("add (M1_NM, 8) %0(0,0)<2> %0(0,0)<2;1,0> %1(0,0)<0;1,0>\n"
               : "+rw"(at)
               : "rw.u"(bytes));
#define LOAD_WORDS(count)                                    \
  asm volatile(                                              \
      "{\n"                                                  \
      ".decl AT v_type=G type=uq num_elts=8 alias=<%1, 0>\n" \
      "lsc_load.ugm.ca.ca (M1, 8) %0:d32x" #count            \
      " flat[AT]:a64\n"                                      \
      "}\n"                                                  \
      : "=rw"(to)                                            \
      : "rw"(at))
  if constexpr (sizeof(T) == sizeof(Words)) LOAD_WORDS(4);
  if constexpr (sizeof(T) == sizeof(Pairs)) LOAD_WORDS(8);
#undef LOAD_WORDS
#endif
  return to;
}

// For 8 lanes: those whose `count` is positive load 8 words. The others' result is undefined. The
// compiler copies the result of a load under a branch, and so waits for it at once.
ONEDNN_OPS_INLINE Pairs load_if([[maybe_unused]] int count, [[maybe_unused]] const char* from) {
  Pairs to = {};
  ONEDNN_OPS_VISA(
      "{\n.decl SOME v_type=P num_elts=8\n"
      "lifetime.start %0\n"
      "cmp.gt (M1, 8) SOME %1(0,0)<1;1,0> 0:d\n"
      "(SOME) lsc_load.ugm.ca.ca (M1, 8) %0:d32x8 flat[%2]:a64\n}\n" : "=rw"(to) : "rw"(count),
      "rw"(reinterpret_cast<std::uintptr_t>(from)));
  return to;
}

// Each lane's own `Bits` bits. The compiler packs a narrow load's result, and so waits for it at
// once.
template <int Bits, int Lanes>
ONEDNN_OPS_INLINE uint32_t load_widened([[maybe_unused]] std::uintptr_t address) {
  uint32_t to = 0;
#define LOAD(size)                                               \
  ONEDNN_OPS_VISA("lsc_load.ugm.ca.ca (M1, %2) %0:" size         \
                  " flat[%1]:a64\n" : "=rw"(to) : "rw"(address), \
                  "P"(Lanes))
  if constexpr (Bits == 8) LOAD("d8u32");
  if constexpr (Bits == 16) LOAD("d16u32");
  if constexpr (Bits == 32) LOAD("d32");
#undef LOAD
  return to;
}

// For 8 lanes, a run of global memory. Component i of lane l is its element 8 * i + l.
template <class Word, int Count>
ONEDNN_OPS_INLINE VectorOf<Word, Count> load_block([[maybe_unused]] std::uintptr_t address) {
  using Bits [[maybe_unused]] = std::make_unsigned_t<Word>;
  using Run [[maybe_unused]] = std::conditional_t<Count == 1, Bits, VectorOf<Bits, Count>>;
  using Result [[maybe_unused]] = VectorOf<Word, Count>;
  ON_DEVICE(return bit_cast<Result>(
      __spirv_SubgroupBlockReadINTEL<Run>(reinterpret_cast<const GLOBAL Bits*>(address))));
}

template <class Word, int Count>
ONEDNN_OPS_INLINE void store_block([[maybe_unused]] std::uintptr_t address,
                                   [[maybe_unused]] VectorOf<Word, Count> run) {
  using Bits [[maybe_unused]] = std::make_unsigned_t<Word>;
  using Run [[maybe_unused]] = std::conditional_t<Count == 1, Bits, VectorOf<Bits, Count>>;
  ON_DEVICE(
      __spirv_SubgroupBlockWriteINTEL(reinterpret_cast<GLOBAL Bits*>(address), bit_cast<Run>(run)));
}

// Keeps the compiler from moving instructions across this point.
ONEDNN_OPS_INLINE void keep_order() { ON_DEVICE(asm volatile("fence_sw\n")); }

// For 8 lanes: component i holds element i of `low` and of `high`. Written as a shuffle, this
// takes four times the moves, and half of them wait for the loads before the step's dpas.
ONEDNN_OPS_INLINE Pairs interleave(Words low, Words high) {
  Pairs to = {};
#ifdef __SYCL_DEVICE_ONLY__
  asm volatile(
      "{\n"
      ".decl TO v_type=G type=uw num_elts=128 alias=<%0, 0>\n"
      ".decl LOW v_type=G type=uw num_elts=64 alias=<%1, 0>\n"
      ".decl HIGH v_type=G type=uw num_elts=64 alias=<%2, 0>\n"
      "mov (M1_NM, 16) TO(0,0)<2> LOW(0,0)<1;8,2>\n"
      "mov (M1_NM, 16) TO(2,0)<2> LOW(1,0)<1;8,2>\n"
      "mov (M1_NM, 16) TO(4,0)<2> LOW(2,0)<1;8,2>\n"
      "mov (M1_NM, 16) TO(6,0)<2> LOW(3,0)<1;8,2>\n"
      "mov (M1_NM, 16) TO(0,1)<2> HIGH(0,0)<1;8,2>\n"
      "mov (M1_NM, 16) TO(2,1)<2> HIGH(1,0)<1;8,2>\n"
      "mov (M1_NM, 16) TO(4,1)<2> HIGH(2,0)<1;8,2>\n"
      "mov (M1_NM, 16) TO(6,1)<2> HIGH(3,0)<1;8,2>\n"
      "}\n"
      : "=rw"(to)
      : "rw"(low), "rw"(high));
#endif
  return to;
}

// Component i of lane l goes to local[lanes * i + l].
ONEDNN_OPS_INLINE void store_local(uint32_t* local, Pairs from) {
  ON_DEVICE(__spirv_SubgroupBlockWriteINTEL((LOCAL uint32_t*)local, from));
}

// A work-group barrier that orders local memory alone, where sycl::group_barrier orders all.
ONEDNN_OPS_INLINE void barrier() {
  ON_DEVICE(__spirv_ControlBarrier(__spv::Scope::Workgroup, __spv::Scope::Workgroup, 0x110));
}

// The same barrier, split into arrive and wait.
ONEDNN_OPS_INLINE void release() { ON_DEVICE(__spirv_ControlBarrierArriveINTEL(2, 2, 0x104)); }
ONEDNN_OPS_INLINE void acquire() { ON_DEVICE(__spirv_ControlBarrierWaitINTEL(2, 2, 0x102)); }

// The halves of a work-group barrier that orders no memory. It only keeps sub-groups in step.
ONEDNN_OPS_INLINE void arrive() { ON_DEVICE(__spirv_ControlBarrierArriveINTEL(2, 2, 0)); }
ONEDNN_OPS_INLINE void wait() { ON_DEVICE(__spirv_ControlBarrierWaitINTEL(2, 2, 0)); }

}  // namespace onednn_ops::gpu::xmx::isa

#undef ON_DEVICE
#undef GLOBAL
#undef LOCAL
