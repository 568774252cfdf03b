// Launches an MoE layer's steps around its products, which all engines share.
#pragma once
#include "common/gate.hpp"
#include "sycl/ops/vectors_launch.hpp"

namespace onednn_ops::gpu {

struct CountKernel;
struct PlaceKernel;
struct DequantizeKernel;
template <class Vectors>
struct GatherKernel;
template <class Vectors>
struct PermuteKernel;
template <class Vectors>
struct CombineKernel;
template <class T>
struct WideCombineKernel;
template <class Vectors>
struct GateBackwardKernel;
template <class T>
struct SwigluBackwardKernel;

struct SortShape {
  // More experts than local memory holds counters for are taken a window at a time.
  static constexpr int kWorkItems = 256, kWindow = 1024;
};

struct WideCombineShape {
  static constexpr int kWorkItems = 32, kVectors = 4;
  static constexpr int kCols = kWorkItems * kVectors * VectorShape::kVector;
  // With fewer, there are too few threads to hide the wait for one slot's row after another.
  static constexpr int kFromTokens = 128;
};

template <class Launcher>
void dispatch(Launcher& launcher, const SortSlots& p) {
  const Grid grid{p.chunks, SortShape::kWorkItems};
  if (p.chunks > 1) launcher.template launch<CountKernel>(p, grid);
  launcher.template launch<PlaceKernel>(p, grid);
}

template <class Launcher>
void dispatch(Launcher& launcher, const Gather& p) {
  if (!p.in_rows)
    return launcher.template launch<DequantizeKernel>(p,
                                                      grid_for_vectors(launcher, p.rows, p.cols));
  launch_copy<GatherKernel>(launcher, p, grid_for_rows(launcher, p.rows, p.cols));
}

template <class Launcher>
void dispatch(Launcher& launcher, const Permute& p) {
  launch_copy<PermuteKernel>(launcher, p, grid_for_rows(launcher, p.tokens, p.cols));
}

template <class Launcher>
void dispatch(Launcher& launcher, const Combine& p) {
  const Grid grid = grid_for_rows(launcher, p.tokens, p.cols);
  if constexpr (!Launcher::kCuda) {
    using S = WideCombineShape;
    if (p.tokens >= S::kFromTokens && p.cols < 1 << 30 && p.in.type != kFloat32 &&
        has_whole_vectors(p.cols, {p.in, p.out})) {
      const Grid narrow{grid.work_groups, S::kWorkItems};
      if (p.in.type == kBFloat16)
        return launcher.template launch<WideCombineKernel<BFloat16>>(p, narrow);
      return launcher.template launch<WideCombineKernel<Float16>>(p, narrow);
    }
  }
  launch_on_vectors<CombineKernel>(launcher, p, grid, {p.in, p.out});
}

// A sub-group takes a slot.
template <class Launcher>
void dispatch(Launcher& launcher, const GateBackward& p) {
  constexpr int kWidestSubGroup = 32;
  const int64_t slots = p.tokens * p.top_k;
  const auto matrices = {p.pre_activation, p.grad, p.grad_pre_activation, p.weighted};
  if constexpr (Launcher::kCuda) {  // XMX does this in the GEMM before
    if (p.activation.algorithm == kSwish && p.gate.layout == kGateHalves && is_plain(p.gate) &&
        p.grad_pre_activation.data && !p.down_bias.data && p.pre_activation.type == kBFloat16 &&
        p.cols < 1 << 30 && has_whole_vectors(p.cols, matrices))
      return launcher.template launch<SwigluBackwardKernel<BFloat16>>(
          p, {int(ceil_div(slots, VectorShape::kWorkItems / kWidestSubGroup)),
              VectorShape::kWorkItems});
  }
  launch_on_vectors<GateBackwardKernel>(
      launcher, p, grid_for_vectors(launcher, slots, kWidestSubGroup * VectorShape::kVector),
      matrices);
}

}  // namespace onednn_ops::gpu
