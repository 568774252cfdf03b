// The xe engine's library: its shapes, and the problems that it takes.
#include "common/exports.hpp"
#include "sycl/gemm/xe/gemm.hpp"
#include "sycl/gemm/xmx/launch.hpp"
#include "sycl/gemm/xmx/shape.hpp"

namespace onednn_ops::gpu::xe {

struct Engine {
  // 32x64 accumulators fill half of a sub-group's 256 registers, and a step's fragments most of the
  // rest. A b that is dense along k takes four times the loads, so there the accumulators are
  // 64x32.
  template <bool ADenseK, bool BDenseK>
  using Large = std::conditional_t<ADenseK && BDenseK, Shape<16, 64, 32, 4, 8, 64, 256>,
                                   Shape<16, 32, 64, 8, 4, 64, 256>>;
  using Medium = Shape<16, 32, 32, 2, 4, 32, 256>;
  using Decode = Shape<16, 8, 16, 1, 4, 32, 128>;
  using LowPrecisionLarge = InParts<Shape<16, 32, 64, 8, 4, 32, 256>, 1>;
  using LowPrecisionDecode = InParts<Shape<16, 8, 16, 1, 2, 32, 128>, 8>;
  static constexpr const char* kNames[] = {"xe:decode", "xe:medium", "xe:large"};

  template <class S, int32_t Type, bool ADenseK, bool BDenseK>
  using Kernel = GemmKernel<S, Type, ADenseK, BDenseK>;

  // The rules of block loads and stores. A pitch of exactly 2^24 is known to fail on Xe2.
  static bool is_surface(const Lines& lines) {
    constexpr int64_t kMax = 1 << 24;
    const int64_t width = 2 * lines.length;
    return lines.aligned(64, 16) && width >= 64 && width % 4 == 0 && width <= lines.pitch_bytes &&
           lines.pitch_bytes < kMax && lines.count <= kMax;
  }

  static bool supports(const Gemm& p) { return is_surface(a_lines(p)) && is_surface(b_lines(p)); }

  static Params params(const Gemm& p) {
    return {p, is_only_rounded(p) && is_surface(out_lines(p))};
  }
};

}  // namespace onednn_ops::gpu::xe

ONEDNN_OPS_EXPORT_GEMM(onednn_ops::gpu::xmx::run<onednn_ops::gpu::xe::Engine>)
