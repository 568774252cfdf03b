// The epilogue that takes a GEMM's sums back through a swish gate, as GateBackward would.
// A row's part of its routing weight's gradient goes to `terms`, at its sub-group's first column.
#pragma once
#include "sycl/gemm/xmx/fused_epilogue.hpp"

namespace onednn_ops::gpu::xmx {

struct GateParams : Params {
  GateBackward gate;
};

template <class Io>
bool passes_gate_in_registers(const Gemm& p, const GateBackward& gate) {
  const auto suits = [&](const Matrix& m, int64_t cols) {
    return !m.data || can_store<Io>(p, m, cols);
  };
  Gemm bare = p;
  bare.residual = {};
  return !has_epilogue(bare) && suits(p.residual, p.n) && p.ragged == kRaggedRows &&
         gate.gate.layout != kGateNone && gate.activation.algorithm == kSwish && p.n % 8 == 0 &&
         suits(gate.pre_activation, 2 * p.n) && suits(gate.grad_pre_activation, 2 * p.n) &&
         suits(gate.weighted, p.n);
}

template <class S, int32_t Type, class Io>
class GateEpilogue {
  static_assert(S::kSubCols % kColsOfTerm == 0);
  using Two = Accumulators[2];
  using Halves = typename Io::template Strip<short, 2>;
  using Pairs = typename Io::template Strip<int, 1>;

  // A matrix with both of a gate's inputs, or their gradients.
  struct Both {
    Halves g, u;
    Pairs interleaved;

    ONEDNN_OPS_INLINE Both(const Matrix& m, const Tile<int32_t>& tile, int n, Place<S> at)
        : g(m, tile, n, at.row, at.cols[0]),
          u(m, tile, 2 * n, at.row, n + at.cols[0]),
          interleaved(m, tile, n, at.row, at.cols[0]) {}
  };

 public:
  ONEDNN_OPS_INLINE static void finish(const GateParams& params, const Tile<int32_t>& tile,
                                       Place<S> place, int lane, AccumulatorsOf<S>& acc) {
    if (tile.padding) return;
    settle<S>(acc);
    add_residual<S, Type, Io>(params.p, tile, place, acc);
    const GateBackward& p = params.gate;
    const int n = params.p.n, last_row = tile.row + tile.rows - 1;
    const bool is_interleaved = p.gate.layout == kGateInterleaved;
    const Both inputs(p.pre_activation, tile, n, place),
        grads(p.grad_pre_activation, tile, n, place);
    const Halves weighted(p.weighted, tile, n, place.row, place.cols[0]);
    const auto lanes = sycl::ext::oneapi::this_work_item::get_sub_group();

    each<S::kRowFragments>([&](auto i) ONEDNN_OPS_INLINE_LAMBDA {
      const int own_row = place.row + kFragmentRows * i + lane;
      const float own_weight = p.row_weights[min(own_row, last_row)];
      Accumulators weights, terms = {};
      ONEDNN_OPS_EACH_FRAGMENT
      for (int r = 0; r < kFragmentRows; ++r)
        weights[r] = sycl::group_broadcast(lanes, own_weight, r);

      each<S::kColFragments / 2>([&](auto pair) ONEDNN_OPS_INLINE_LAMBDA {
        constexpr int j = 2 * pair;
        Two g, u;
        load<i, j>(inputs, is_interleaved, g, u);
        const auto pass = [&](const Gate& gate) ONEDNN_OPS_INLINE_LAMBDA {
          ONEDNN_OPS_EACH_FRAGMENT
          for (int e = 0; e < 2; ++e)
            go_back(gate, p.activation.alpha, weights, g[e], u[e], acc[i][j + e], terms);
        };
        // Adding -0 changes no value, so it is compiled away with the limit.
        is_plain(p.gate) ? pass({0, math::kInfinity, -0.f}) : pass(p.gate);
        if (p.grad_pre_activation.data) store<i, j>(grads, is_interleaved, g, u);
        if (p.weighted.data) weighted.template store<i, j>(rounded<Type, 2>(&acc[i][j]));
      });

      float own_term = 0;
      ONEDNN_OPS_EACH_FRAGMENT
      for (int r = 0; r < kFragmentRows; ++r) {
        const float sum = sycl::reduce_over_group(lanes, +terms[r], sycl::plus<float>());
        own_term = lane == r ? sum : own_term;
      }
      if (lane < kFragmentRows && own_row <= last_row)
        term_of(p, own_row, place.cols[0]) = own_term;
    });
  }

 private:
  // g and u become their gradients, and `sums` the gate's result times its routing weight.
  ONEDNN_OPS_INLINE static void go_back(const Gate& gate, float alpha, Accumulators weights,
                                        Accumulators& g, Accumulators& u, Accumulators& sums,
                                        Accumulators& terms) {
    ONEDNN_OPS_EACH_FRAGMENT
    for (int r = 0; r < kFragmentRows; ++r) {
      // As in swish(), one hardware exp serves a 16-bit result.
      const float x = gate_input(gate, g[r]), exponent = x * (alpha * -math::kLog2E);
      const float logistic = sycl::native::recip(1 + sycl::native::exp2(exponent));
      const float finite = sycl::fmin(sycl::fmax(exponent, -256.f), 256.f);
      const float slope = logistic * (1 + finite * (logistic * math::kLn2 - math::kLn2));
      const GateGradients back =
          through_gate(gate, true, g[r], u[r], x * logistic, slope, weights[r] * sums[r]);
      terms[r] += sums[r] * back.result;
      g[r] = back.g, u[r] = back.u, sums[r] = weights[r] * back.result;
    }
  }

  ONEDNN_OPS_INLINE static float widened(uint16_t bits) { return widen(Element<Type>{bits}); }

  template <int I, int J>
  ONEDNN_OPS_INLINE static void load(const Both& from, bool is_interleaved, Two& g, Two& u) {
    if (is_interleaved) {
      each<2>([&](auto e) ONEDNN_OPS_INLINE_LAMBDA {
        const auto words = from.interleaved.template load<I, J + e>();
        ONEDNN_OPS_EACH_FRAGMENT
        for (int r = 0; r < kFragmentRows; ++r)
          g[e][r] = widened(words[r]), u[e][r] = widened(words[r] >> 16);
      });
    } else {
      const auto gates = from.g.template load<I, J>(), linear = from.u.template load<I, J>();
      ONEDNN_OPS_EACH_FRAGMENT
      for (int e = 0; e < 2 * kFragmentRows; ++e)
        g[e % 2][e / 2] = widened(gates[e]), u[e % 2][e / 2] = widened(linear[e]);
    }
  }

  template <int I, int J>
  ONEDNN_OPS_INLINE static void store(const Both& to, bool is_interleaved, const Two& g,
                                      const Two& u) {
    if (is_interleaved) {
      each<2>([&](auto e) ONEDNN_OPS_INLINE_LAMBDA {
        xmx::Pairs words;
        ONEDNN_OPS_EACH_FRAGMENT
        for (int r = 0; r < kFragmentRows; ++r)
          words[r] = bit_cast<int>(
              VectorOf<uint16_t, 2>{isa::round<Type>(g[e][r]), isa::round<Type>(u[e][r])});
        to.interleaved.template store<I, J + e>(words);
      });
    } else {
      to.g.template store<I, J>(rounded<Type, 2>(g));
      to.u.template store<I, J>(rounded<Type, 2>(u));
    }
  }
};

}  // namespace onednn_ops::gpu::xmx
