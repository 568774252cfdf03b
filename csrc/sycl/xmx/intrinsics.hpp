// Intel's matrix and block instructions, as SPIR-V. emulation.hpp has the same interface.
#pragma once
#include <sycl/ext/intel/experimental/grf_size_properties.hpp>

#include "sycl/xmx/fragments.hpp"
#include "sycl/xmx/surface.hpp"

#ifdef __SYCL_DEVICE_ONLY__
// The SPIR-V translator turns calls to these global names into instructions.
#define BUILTIN SYCL_EXTERNAL __attribute__((convergent))
#define XMX onednn_ops::gpu::xmx
#define BLOCK int element_bytes, int block_cols, int block_rows, int blocks
#define REGION int width, int height, int pitch, XMX::Coordinate at
BUILTIN void __spirv_Subgroup2DBlockLoadINTEL(BLOCK, const void* base, REGION, void* to);
BUILTIN void __spirv_Subgroup2DBlockLoadTransformINTEL(BLOCK, const void* base, REGION, void* to);
BUILTIN void __spirv_Subgroup2DBlockLoadTransposeINTEL(BLOCK, const void* base, REGION, void* to);
BUILTIN void __spirv_Subgroup2DBlockPrefetchINTEL(BLOCK, const void* base, REGION);
BUILTIN void __spirv_Subgroup2DBlockStoreINTEL(BLOCK, const void* from, void* base, REGION);
BUILTIN XMX::Sums __spirv_SubgroupMatrixMultiplyAccumulateINTEL(int k, XMX::Halves, XMX::Pairs,
                                                                XMX::Sums, int types);
BUILTIN XMX::Sums __spirv_SubgroupMatrixMultiplyAccumulateINTEL(int k, XMX::Pairs, XMX::Pairs,
                                                                XMX::Sums, int types);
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

namespace onednn_ops::gpu::xmx {

struct Intrinsics {
  template <class S>
  static auto properties() {
    namespace syclex = sycl::ext::oneapi::experimental;
    return syclex::properties{sycl::ext::intel::experimental::grf_size<S::kRegisters>,
                              syclex::sub_group_size<S::kLanes>,
                              syclex::work_group_size<S::kWorkItems>};
  }

  template <class Launch>
  static void run(sycl::queue&, Launch launch) {
    launch(Intrinsics{});
  }

  // a * b + c. `A` is Halves for 16 lanes and Pairs for 8.
  template <int32_t Type, class A>
  ONEDNN_OPS_INLINE Sums multiply_add(A a, Pairs b, Sums c) const {
    ON_DEVICE(return __spirv_SubgroupMatrixMultiplyAccumulateINTEL(
        kFragmentDepth, a, b, c, Type == kBFloat16 ? 0x3000 : 0xc00));
  }

  // Rows x 32 elements, as [16 columns][8 rows].
  template <int Fragments>
  ONEDNN_OPS_INLINE void load(Surface s, Coordinate at, Halves (&to)[2][Fragments]) const {
    ON_DEVICE(__spirv_Subgroup2DBlockLoadINTEL(2, 16, 8 * Fragments, 2, s.base, s.width, s.height,
                                               s.pitch, at, to));
  }

  // 32 rows of one or two times 16 elements, as [16 columns][16 rows], with the rows in pairs.
  template <int Blocks>
  ONEDNN_OPS_INLINE void load_paired(Surface s, Coordinate at, Pairs (&to)[Blocks][2]) const {
    ON_DEVICE(__spirv_Subgroup2DBlockLoadTransformINTEL(2, 16, 32, Blocks, s.base, s.width,
                                                        s.height, s.pitch, at, to));
  }

  // 16 rows of 8 pairs, a row to each lane. The column is counted in pairs.
  ONEDNN_OPS_INLINE void load_transposed(Surface s, Coordinate at, Pairs& to) const {
    ON_DEVICE(__spirv_Subgroup2DBlockLoadTransposeINTEL(4, 8, 16, 1, s.base, s.width, s.height,
                                                        s.pitch, at, &to));
  }

  // Rows x 32 elements.
  template <int Rows>
  ONEDNN_OPS_INLINE void prefetch(Surface s, Coordinate at) const {
    ON_DEVICE(__spirv_Subgroup2DBlockPrefetchINTEL(2, 16, Rows, 2, s.base, s.width, s.height,
                                                   s.pitch, at));
  }

  // 8 x 16 elements.
  ONEDNN_OPS_INLINE void store(Surface s, Coordinate at, Halves from) const {
    ON_DEVICE(__spirv_Subgroup2DBlockStoreINTEL(2, 16, 8, 1, &from, s.base, s.width, s.height,
                                                s.pitch, at));
  }

  // For 8 lanes: component i of lane l is local[8 * i + l].
  ONEDNN_OPS_INLINE Pairs load_local(const uint32_t* local) const {
    using Words [[maybe_unused]] = uint32_t __attribute__((ext_vector_type(8)));
    ON_DEVICE(return bit_cast<Pairs>(__spirv_SubgroupBlockReadINTEL<Words>(
        (const __attribute__((opencl_local)) uint32_t*)local)));
  }

  // The halves of a work-group barrier that orders no memory. It only keeps sub-groups in step.
  ONEDNN_OPS_INLINE void arrive() const { ON_DEVICE(__spirv_ControlBarrierArriveINTEL(2, 2, 0)); }
  ONEDNN_OPS_INLINE void wait() const { ON_DEVICE(__spirv_ControlBarrierWaitINTEL(2, 2, 0)); }
};

}  // namespace onednn_ops::gpu::xmx

#undef ON_DEVICE
