// The Hopper instructions that the engine uses, but for wgmma. Local addresses are 32-bit offsets.
#pragma once
#include "common/base.hpp"

namespace onednn_ops::gpu::hopper::ptx {

// The generic address of the kernel's parameters. TMA reads tensor maps from there, but taking a
// member's address in C++ would copy them to the stack. The build gives the parameter this name.
ONEDNN_OPS_INLINE uint64_t parameters() {
  uint64_t address;
  asm("{ .reg .u64 at; mov.u64 at, onednn_ops_parameters; cvta.param.u64 %0, at; }"
      : "=l"(address));
  return address;
}

// The parameters through an opaque pointer. Within a loop, this keeps the compiler from hoisting
// all that follows from them, and spilling it.
template <class Params>
ONEDNN_OPS_INLINE Params parameters_anew() {
  using InParameterSpace = const __attribute__((address_space(101))) uint64_t*;
  uint64_t address;
  asm volatile("mov.u64 %0, onednn_ops_parameters;" : "=l"(address));
  uint64_t words[sizeof(Params) / 8];
#pragma unroll
  for (size_t i = 0; i < sizeof(Params) / 8; ++i)
    words[i] = reinterpret_cast<InParameterSpace>(address)[i];
  return __builtin_bit_cast(Params, words);
}

template <int Registers>
ONEDNN_OPS_INLINE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
ONEDNN_OPS_INLINE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// Every kernel is launched before the one ahead of it has ended, and must wait for it before it
// touches global memory. The build starts all other kernels with these two instructions.
ONEDNN_OPS_INLINE void wait_for_earlier_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

// The next kernel may start only after this wait, so it can rely on all that came before this one.
ONEDNN_OPS_INLINE void follow_earlier_kernel() {
  wait_for_earlier_kernel();
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

template <class T>
ONEDNN_OPS_INLINE T& local(uint32_t address) {
  return *static_cast<T*>(reinterpret_cast<__attribute__((opencl_local)) T*>(uint64_t{address}));
}

// Tells the compiler that a value is the same in every lane.
ONEDNN_OPS_INLINE int uniform(int value) {
  return __nvvm_shfl_sync_idx_i32(0xffffffff, value, 0, 31);
}

// True in one lane of the warp, and always the same one.
ONEDNN_OPS_INLINE bool elect() {
  int chosen;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }"
               : "=r"(chosen));
  return chosen;
}

ONEDNN_OPS_INLINE void sync_warp() { asm volatile("bar.warp.sync 0xffffffff;" ::: "memory"); }

ONEDNN_OPS_INLINE void sync_named(uint32_t barrier, uint32_t work_items) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(work_items) : "memory");
}

ONEDNN_OPS_INLINE void barrier_init(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

ONEDNN_OPS_INLINE void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

ONEDNN_OPS_INLINE void arrive_expecting(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

ONEDNN_OPS_INLINE void wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// This work-group's place in its cluster.
ONEDNN_OPS_INLINE int rank() {
  int index;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(index));
  return index;
}

// Work-items that have ended count as arrived.
ONEDNN_OPS_INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The same place in another member's local memory, for the two functions below.
ONEDNN_OPS_INLINE uint32_t address_in(int rank, uint32_t address) {
  uint32_t theirs;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(theirs) : "r"(address), "r"(rank));
  return theirs;
}

ONEDNN_OPS_INLINE void arrive_at(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

ONEDNN_OPS_INLINE void store_64_bits_at(uint32_t address, uint64_t bits) {
  asm volatile("st.relaxed.cluster.shared::cluster.u64 [%0], %1;" ::"r"(address), "l"(bits)
               : "memory");
}

// Reads what another member may be writing.
ONEDNN_OPS_INLINE uint64_t poll_64_bits(uint32_t address) {
  uint64_t bits;
  asm volatile("ld.relaxed.cluster.shared::cta.u64 %0, [%1];"
               : "=l"(bits)
               : "r"(address)
               : "memory");
  return bits;
}

// Makes ordinary writes to local memory visible to TMA.
ONEDNN_OPS_INLINE void fence_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

ONEDNN_OPS_INLINE void prefetch_map(uint64_t map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

struct Coordinates {
  int32_t element, line, group;
};

// Loads to the same place, and tells the same barrier, in each of a cluster's work-groups.
template <int Cluster>
ONEDNN_OPS_INLINE void tma_load(uint32_t to, uint64_t map, Coordinates at, uint32_t barrier) {
#define LOAD(kind, members)                                                                       \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" kind \
               " [%0], [%1, {%2, %3, %4}], [%5]" members ";" ::"r"(to),                           \
               "l"(map), "r"(at.element), "r"(at.line), "r"(at.group), "r"(barrier),              \
               "h"(uint16_t{(1 << Cluster) - 1})                                                  \
               : "memory")
  if constexpr (Cluster > 1)
    LOAD(".multicast::cluster", ", %6");
  else
    LOAD("", "");
#undef LOAD
}

ONEDNN_OPS_INLINE void tma_store(uint64_t map, Coordinates at, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];\n"
      "cp.async.bulk.commit_group;" ::"l"(map),
      "r"(at.element), "r"(at.line), "r"(at.group), "r"(from)
      : "memory");
}

// Returns when at most Pending of this work-item's stores still read local memory.
template <int Pending>
ONEDNN_OPS_INLINE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// Copies 16 bytes to local memory, or zeroes them without reading. It does not wait.
ONEDNN_OPS_INLINE void copy_16(uint32_t to, const void* from, bool zeroes) {
  asm volatile(
      "{ .reg .pred zeroes; setp.ne.b32 zeroes, %2, 0;\n"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, zeroes; }" ::"r"(to),
      "l"(from), "r"(int{zeroes})
      : "memory");
}

// These hide from the compiler how a value was made, so that it is neither hoisted nor made again.
ONEDNN_OPS_INLINE void pin(int& value) { asm volatile("" : "+r"(value)); }
template <class T>
ONEDNN_OPS_INLINE void pin(T*& address) {
  asm volatile("" : "+l"(address));
}

// An unsigned element of global memory. A miss also brings its neighbours into the L2 cache.
template <class T>
ONEDNN_OPS_INLINE uint32_t load_ahead(const T* address) {
  uint32_t bits;
  asm volatile("ld.global.L2::256B.u%2 %0, [%1];" : "=r"(bits) : "l"(address), "n"(8 * sizeof(T)));
  return bits;
}

// 16 bytes that are read once, or zeroes.
ONEDNN_OPS_INLINE void stream_4(const void* address, bool wanted, uint32_t (&words)[4]) {
  words[0] = words[1] = words[2] = words[3] = 0;
  if (wanted)
    asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(address));
}

// The low halves of two words, or else the high ones.
ONEDNN_OPS_INLINE uint32_t pick_halves(uint32_t first, uint32_t second, bool high) {
  return __nvvm_prmt(first, second, high ? 0x7632 : 0x5410);
}

// A warp adds a 16x16 by 16x8 GEMM. `a` and the accumulators are laid out as wgmma.hpp has a
// warp's. Lane 4 g + t has column g of `b`, at the same k as in `a`.
template <int32_t Type>
ONEDNN_OPS_INLINE void multiply_16x8(float (&acc)[4], const uint32_t (&a)[4],
                                     const uint32_t (&b)[2]) {
#define MMA(type)                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (Type == kBFloat16)
    MMA("bf16");
  else
    MMA("f16");
#undef MMA
}

template <int Bits>
ONEDNN_OPS_INLINE uint32_t load_local(uint32_t address) {
  uint32_t bits;
  asm volatile("ld.shared.u%2 %0, [%1];" : "=r"(bits) : "r"(address), "n"(Bits) : "memory");
  return bits;
}

ONEDNN_OPS_INLINE uint32_t e4m3_to_halves(uint16_t pair) {
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

// These two are for pairs of bfloat16.
ONEDNN_OPS_INLINE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  uint32_t product;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}
ONEDNN_OPS_INLINE uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  uint32_t difference;
  asm("sub.rn.bf16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
  return difference;
}

// (bits & mask) ^ others, in one instruction.
ONEDNN_OPS_INLINE uint32_t mask_into(uint32_t bits, uint32_t mask, uint32_t others) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(bits), "r"(mask), "r"(others));
  return result;
}

ONEDNN_OPS_INLINE void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

ONEDNN_OPS_INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A copy that stays in its branch. Otherwise the compiler merges the branches that pick among
// registers into an indexed load, or hoists the work on every candidate out of their loop.
ONEDNN_OPS_INLINE float copy(float value) {
  float same;
  asm volatile("mov.f32 %0, %1;" : "=f"(same) : "f"(value));
  return same;
}

// For what a loop should work out anew in each turn, to have registers for other things.
ONEDNN_OPS_INLINE int lane() {
  int index;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(index));
  __builtin_assume(index >= 0 && index < 32);
  return index;
}

ONEDNN_OPS_INLINE int warp() {
  int id;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(id));
  return unsigned(id) / 32;
}

// Writes a warp's 16x16 piece. Lane l names where row l % 16 has columns l / 16 * 8 and up.
ONEDNN_OPS_INLINE void store_16x16(uint32_t address, const uint32_t* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

// The reverse of store_16x16.
ONEDNN_OPS_INLINE void load_16x16(uint32_t address, uint32_t* pairs) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(address)
               : "memory");
}

// Writes a warp's four 8x8 pieces, each transposed. Lane l names row l % 8 of piece l / 8.
ONEDNN_OPS_INLINE void store_4_transposed(uint32_t address, const uint32_t* pairs) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
      "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
      : "memory");
}

ONEDNN_OPS_INLINE void store_2(uint32_t address, const float* values) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(values[0]), "f"(values[1])
               : "memory");
}

ONEDNN_OPS_INLINE void store_4(uint32_t address, const float* values) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(values[0]),
               "f"(values[1]), "f"(values[2]), "f"(values[3])
               : "memory");
}

ONEDNN_OPS_INLINE void store_2_bytes(uint32_t address, uint16_t bits) {
  asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "h"(bits) : "memory");
}

ONEDNN_OPS_INLINE void store_global_4(const void* address, const float* values) {
  asm volatile("st.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(values[0]),
               "f"(values[1]), "f"(values[2]), "f"(values[3])
               : "memory");
}

ONEDNN_OPS_INLINE void load_2(uint32_t address, float* values) {
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
               : "=f"(values[0]), "=f"(values[1])
               : "r"(address)
               : "memory");
}

ONEDNN_OPS_INLINE void store_16_zero_bytes(uint32_t address) {
  asm volatile("st.shared.v4.u32 [%0], {0, 0, 0, 0};" ::"r"(address) : "memory");
}

ONEDNN_OPS_INLINE void load_4(uint32_t address, float* values) {
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3])
               : "r"(address)
               : "memory");
}

}  // namespace onednn_ops::gpu::hopper::ptx
