// The xe engine's library: its shapes, and the problems that it takes.
#define ONEDNN_OPS_HARDWARE_MATH
#include "sycl/gemm/xe/gemm.hpp"
#include "sycl/gemm/xmx/launch.hpp"
#include "sycl/gemm/xmx/shape.hpp"

namespace onednn_ops::gpu::xe {

struct Engine {
  // 32x64 accumulators fill half of a sub-group's 256 registers, and a step's fragments most of the
  // rest. A b that is dense along k takes four times the loads, so there the accumulators are
  // 64x32, which leaves the general kernel too few registers.
  template <bool ADenseK, bool BDenseK, class Ending>
  using Large =
      std::conditional_t<ADenseK && BDenseK && Ending::kOwnsTile, Shape<16, 64, 32, 4, 8, 64, 256>,
                         Shape<16, 32, 64, 8, 4, 64, 256>>;
  using Medium = Shape<16, 32, 32, 2, 4, 32, 256>;
  using Decode = Shape<16, 8, 16, 1, 4, 32, 128>;
  // With few rows, k is split, so that a narrow GEMM still fills the card.
  using PackedDecode = InParts<Shape<16, 8, 32, 1, 1, kPackedStep, 128>, 4>;
  using PackedMedium = InParts<Shape<16, 32, 32, 1, 1, kPackedStep, 256>, 4>;
  // Tall accumulators share each dequantized weight between more rows.
  using PackedLarge = InParts<Shape<16, 64, 32, 4, 8, kPackedStep, 256>, 1>;
  using LowPrecisionLarge = InParts<Shape<16, 32, 64, 8, 4, 32, 256>, 1>;
  using LowPrecisionDecode = InParts<Shape<16, 8, 16, 1, 2, 32, 128>, 8>;
  static constexpr const char* kNames[] = {"xe:decode", "xe:medium", "xe:large"};

  using Io = xe::Io;
  template <class S, int32_t Type, bool ADenseK, bool BDenseK, class Ending>
  using Kernel = GemmKernel<S, Type, ADenseK, BDenseK, Ending>;

  static bool supports(const Gemm& p) { return is_surface(a_lines(p)) && is_surface(b_lines(p)); }
};

}  // namespace onednn_ops::gpu::xe

ONEDNN_OPS_EXPORT_ENGINE(onednn_ops::gpu::xe::Engine)
