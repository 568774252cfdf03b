// Lets the tests give one emulated instruction any arguments, to see each rule enforced.
// Linked into the emulated xe library alone.
#include "common/exports.hpp"
#include "sycl/xmx/emulation.hpp"

namespace onednn_ops::gpu::xmx {

enum class Probed : int32_t {
  kLoad,
  kPaired,
  kTransposed,
  kPrefetch,
  kStore,
  kMultiply,
  kLocal,
  kLocalStore,
  kLocalHalves,
  kInterleave,
  kMultiplyIntegers,
  kFragment
};

template <int Lanes>
struct ProbeKernel {
  Emulation emulation;
  Probed instruction;
  Surface surface;
  int column, column_for_each_lane;

  [[sycl::reqd_sub_group_size(Lanes)]] void operator()(sycl::nd_item<1> item) const {
    const Coordinate at{column + column_for_each_lane * int(item.get_local_id(0)), 0};
    Halves halves[2][1] = {};
    Pairs pairs[1][2] = {};
    if (instruction == Probed::kLoad) emulation.load(surface, at, halves);
    if (instruction == Probed::kPaired) emulation.load_paired(surface, at, pairs);
    if (instruction == Probed::kTransposed) emulation.load_transposed(surface, at, pairs[0][0]);
    if (instruction == Probed::kPrefetch) emulation.prefetch<8>(surface, at);
    if (instruction == Probed::kStore) emulation.store(surface, at, halves[0][0]);
    if (instruction == Probed::kMultiply)
      emulation.multiply_add<kBFloat16>(Halves{}, Pairs{}, Sums{});
    uint32_t* local = static_cast<uint32_t*>(surface.base) + at.x;
    Halves block[2][4];
    if (instruction == Probed::kLocal) emulation.load_local(local);
    if (instruction == Probed::kLocalStore) emulation.store_local(local, Pairs{});
    if (instruction == Probed::kLocalHalves) emulation.load_local(local, block);
    if (instruction == Probed::kInterleave) emulation.interleave(Words{}, Words{});
    if (instruction == Probed::kMultiplyIntegers)
      emulation.multiply_add<kInt8>(Halves{}, Pairs{}, IntegerSums{});
    if (instruction == Probed::kFragment) emulation.load_fragment<Pairs>(local);
  }
};

extern "C" ONEDNN_OPS_API const char* onednn_ops_probe_emulation(
    sycl::queue* queue, Probed instruction, void* base, int width, int height, int pitch,
    int column, int column_for_each_lane, int lanes) {
  return guarded([&] {
    Emulation::run(*queue, [&](Emulation emulation) {
      const Surface surface{base, width, height, pitch};
      const sycl::nd_range<1> range(lanes, lanes);
      if (lanes == 8)
        queue->parallel_for(
            range, ProbeKernel<8>{emulation, instruction, surface, column, column_for_each_lane});
      else
        queue->parallel_for(
            range, ProbeKernel<16>{emulation, instruction, surface, column, column_for_each_lane});
    });
  });
}

}  // namespace onednn_ops::gpu::xmx
