// Compiled to PTX alone, and never run. It goes through the planning code with a launcher that
// only names each kernel, so the compiler emits exactly the kernels that a plan can launch.
#include <sycl/sycl.hpp>

#include "common/exports.hpp"
#include "sycl/gemm/hopper/gemm.hpp"
#include "sycl/gemm/hopper/gemv.hpp"
#include "sycl/gemm/hopper/packed.hpp"
#include "sycl/launch/dispatch.hpp"
#include "sycl/launch/kernels.hpp"

namespace onednn_ops::gpu {

struct NamingLauncher {
  static constexpr bool kCuda = true;
  sycl::queue& queue;
  const void* lone_result;

  int compute_units() const;
  bool is_hopper() const;
  void encode(hopper::TensorMap&, const hopper::TensorMapSpec&);

  template <class Kernel, class Params>
  void launch(const Params& params, Grid) {
    queue.parallel_for(sycl::nd_range<1>{1, 1}, Kernel{params});
  }
};

void name_kernels(NamingLauncher& launcher) {
  run_steps(
      {}, "",
      [&](const Gemm& p, int32_t shape) { return dispatch(launcher, p, kEngineAuto, shape); },
      [&](const auto& problem) { dispatch(launcher, problem); });
}

}  // namespace onednn_ops::gpu
