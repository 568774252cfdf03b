// The xe_hpg engine's library: its shapes, and the problems that it takes.
#define ONEDNN_OPS_HARDWARE_MATH
#include "sycl/gemm/xe_hpg/gemm.hpp"
#include "sycl/gemm/xmx/launch.hpp"
#include "sycl/gemm/xmx/shape.hpp"

namespace onednn_ops::gpu::xe_hpg {

struct Engine {
  // Registers are half as wide as Xe2's, so 32x32 accumulators fill half of them.
  template <bool ADenseK, bool BDenseK, class Ending>
  using Large = Shape<8, 32, 32, 8, 4, 32, 256>;
  using Medium = Shape<8, 32, 16, 2, 8, 32, 256>;
  using Decode = Shape<8, 8, 8, 1, 8, 64, 256>;
  using PackedDecode = InParts<Shape<8, 8, 16, 1, 1, kPackedStep, 256>, 8>;
  using PackedMedium = InParts<Shape<8, 32, 16, 1, 4, kPackedStep, 256>, 4>;
  using PackedLarge = InParts<Shape<8, 64, 16, 2, 16, kPackedStep, 256>, 1>;
  using LowPrecisionLarge = InParts<Shape<8, 32, 32, 8, 4, 32, 256>, 1>;
  using LowPrecisionDecode = InParts<Shape<8, 8, 8, 1, 4, 32, 128>, 8>;
  static constexpr const char* kNames[] = {"xe_hpg:decode", "xe_hpg:medium", "xe_hpg:large"};

  using Io = xe_hpg::Io;
  template <class S, int32_t Type, bool ADenseK, bool BDenseK, class Ending>
  using Kernel = GemmKernel<S, Type, ADenseK, BDenseK, Ending>;

  static bool is_whole_vectors(const Lines& lines) {
    return lines.aligned(16, 16) && lines.length % kVector == 0;
  }

  static bool supports(const Gemm& p) {
    return is_whole_vectors(a_lines(p)) && is_whole_vectors(b_lines(p));
  }
};

}  // namespace onednn_ops::gpu::xe_hpg

ONEDNN_OPS_EXPORT_ENGINE(onednn_ops::gpu::xe_hpg::Engine)
