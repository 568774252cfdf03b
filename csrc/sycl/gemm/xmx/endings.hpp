// The ways in which a float GEMM kernel can end: how it gets its tiles, and finishes them.
#pragma once
#include "sycl/gemm/xmx/epilogue.hpp"
#include "sycl/gemm/xmx/gate_backward.hpp"

namespace onednn_ops::gpu::xmx {

// Any epilogue, by way of private memory, in a loop over tiles.
struct General {
  using OwnParams = Params;
  static constexpr bool kOwnsTile = false;
};

struct Fused {
  using OwnParams = Params;
  static constexpr bool kOwnsTile = true;

  // A weight's gradient, whose a is dense along its rows, is only ever rounded.
  template <class S, int32_t Type, class Io, bool ADenseK>
  ONEDNN_OPS_INLINE static void finish(const Params& params, const Tile<int32_t>& tile,
                                       Place<S> place, int lane, AccumulatorsOf<S>& acc) {
    Epilogue<S, Type, Io, false, ADenseK>(params, tile, place, acc).finish(lane);
  }
};

struct ThroughGate {
  using OwnParams = GateParams;
  static constexpr bool kOwnsTile = true;

  template <class S, int32_t Type, class Io, bool>
  ONEDNN_OPS_INLINE static void finish(const GateParams& params, const Tile<int32_t>& tile,
                                       Place<S> place, int lane, AccumulatorsOf<S>& acc) {
    GateEpilogue<S, Type, Io>::finish(params, tile, place, lane, acc);
  }
};

}  // namespace onednn_ops::gpu::xmx
