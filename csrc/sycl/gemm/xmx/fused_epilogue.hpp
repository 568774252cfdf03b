// The epilogue in registers: column scales, a bias, a residual, the usual activations and both
// gates.
#pragma once
#include "common/numbers.hpp"
#include "sycl/gemm/common/activations.hpp"
#include "sycl/gemm/common/operands.hpp"
#include "sycl/gemm/xmx/own_tile.hpp"

namespace onednn_ops::gpu::xmx {

template <class Io>
bool can_store(const Gemm& p, const Matrix& to, int64_t cols) {
  return to.type == p.a.type && to.col_stride == 1 &&
         Io::suits_strips(Lines::of(to, p.m, cols, p.ragged == kRaggedRows, false));
}

template <class Io>
bool finishes_in_registers(const Gemm& p) {
  const auto is_one_row = [&](const Matrix& m) { return !m.data || !m.row_stride || p.m == 1; };
  const bool has_more = p.out_scale.data || p.out_zero_point.data || p.out_format != kFormatNone ||
                        p.sum_scales[kRowScale].data || p.sum_scales[kTensorScaleOfA].data;
  return !has_more && FusedActivations::has(p.activation.algorithm) &&
         can_store<Io>(p, p.out, p.n >> (p.gate.layout != kGateNone)) &&
         (!p.pre_activation.data || can_store<Io>(p, p.pre_activation, p.n)) &&
         (!p.residual.data || can_store<Io>(p, p.residual, p.n)) && is_one_row(p.bias) &&
         is_float(p.bias.type) && is_one_row(p.sum_scales[kColumnScale]) &&
         is_one_row(p.sum_scales[kTensorScaleOfB]);
}

template <class S>
using AccumulatorsOf = Accumulators[S::kRowFragments][S::kColFragments];

// The compiler's own instructions take one register each, where the hardware's can take two.
#define ONEDNN_OPS_ON_FRAGMENT(TWO) TWO(0) TWO(2) TWO(4) TWO(6)

template <class S>
ONEDNN_OPS_INLINE void clear(AccumulatorsOf<S>& acc) {
#define ZERO(r) "mov (M1_NM, %1) %0(" #r ",0)<1> 0x0:f\n"
  ONEDNN_OPS_EACH_FRAGMENT
  for (auto& row : acc) ONEDNN_OPS_EACH_FRAGMENT
  for ([[maybe_unused]] Accumulators& sums : row)
    ONEDNN_OPS_VISA(ONEDNN_OPS_ON_FRAGMENT(ZERO) : "=rw"(sums) : "P"(2 * S::kLanes));
#undef ZERO
}

// Has a fragment worked out here, in registers of its own. Xe-HPG's compiler would otherwise put
// that off, or keep a second copy in the main loop, and spill.
template <class S>
ONEDNN_OPS_INLINE void settle([[maybe_unused]] Accumulators& sums) {
#define MOVE(r) "mov (M1_NM, %2) %0(" #r ",0)<1> %1(" #r ",0)<1;1,0>\n"
  if constexpr (S::kLanes == 8)
    ONEDNN_OPS_VISA(ONEDNN_OPS_ON_FRAGMENT(MOVE) : "=rw"(sums) : "rw"(sums), "P"(2 * S::kLanes));
#undef MOVE
}

template <class S>
ONEDNN_OPS_INLINE void settle(AccumulatorsOf<S>& acc) {
  ONEDNN_OPS_EACH_FRAGMENT
  for (auto& row : acc) ONEDNN_OPS_EACH_FRAGMENT
  for (Accumulators& sums : row) settle<S>(sums);
}

// x / (1 + 2^(rate * x)). A 16-bit result needs none of math::logistic's care for the last bits.
template <int Lanes>
ONEDNN_OPS_INLINE void swish([[maybe_unused]] Accumulators& x, [[maybe_unused]] float rate) {
#define SWISH(r)                          \
  "mul (M1_NM, %2) T(" #r ",0)<1> %0(" #r \
  ",0)<1;1,0> %1(0,0)<0;1,0>\n"           \
  "exp (M1_NM, %2) T(" #r ",0)<1> T(" #r  \
  ",0)<1;1,0>\n"                          \
  "add (M1_NM, %2) T(" #r ",0)<1> T(" #r  \
  ",0)<1;1,0> 0x3f800000:f\n"             \
  "inv (M1_NM, %2) T(" #r ",0)<1> T(" #r  \
  ",0)<1;1,0>\n"                          \
  "mul (M1_NM, %2) %0(" #r ",0)<1> %0(" #r ",0)<1;1,0> T(" #r ",0)<1;1,0>\n"
  ONEDNN_OPS_VISA("{\n.decl T v_type=G type=f num_elts=%3 align=GRF\n" ONEDNN_OPS_ON_FRAGMENT(
                      SWISH) "}\n" : "+rw"(x) : "rw.u"(rate),
                  "P"(2 * Lanes), "P"(8 * Lanes));
#undef SWISH
}
#undef ONEDNN_OPS_ON_FRAGMENT

// `Wide` neighbouring fragments, row by row.
template <int32_t Type, int Wide>
ONEDNN_OPS_INLINE VectorOf<short, kFragmentRows * Wide> rounded(const Accumulators* first) {
  VectorOf<short, kFragmentRows * Wide> rows;
  ONEDNN_OPS_EACH_FRAGMENT
  for (int e = 0; e < kFragmentRows * Wide; ++e)
    rows[e] = isa::round<Type>(first[e % Wide][e / Wide]);
  return rows;
}

template <class S, int32_t Type, class Io>
ONEDNN_OPS_INLINE void add_residual(const Gemm& p, const Tile<int32_t>& tile, Place<S> place,
                                    AccumulatorsOf<S>& acc) {
  if (!p.residual.data) return;
  constexpr int kHalf = Place<S>::kHalf, kWide = min(kHalf, 2);
  each<2>([&](auto half) ONEDNN_OPS_INLINE_LAMBDA {
    const typename Io::template Strip<short, kWide> at(p.residual, tile, p.n, place.row,
                                                       place.cols[half]);
    each<S::kRowFragments * kHalf / kWide>([&](auto index) ONEDNN_OPS_INLINE_LAMBDA {
      constexpr int i = index / (kHalf / kWide), j = index % (kHalf / kWide) * kWide;
      const auto terms = at.template load<i, j>();
      ONEDNN_OPS_EACH_FRAGMENT
      for (int e = 0; e < kFragmentRows * kWide; ++e)
        acc[i][half * kHalf + j + e % kWide][e / kWide] +=
            p.residual_scale * widen(Element<Type>{uint16_t(terms[e])});
      ONEDNN_OPS_EACH_FRAGMENT
      for (int e = 0; e < kWide; ++e) settle<S>(acc[i][half * kHalf + j + e]);
    });
  });
}

// `Scaled` is for a quantized b, beside which there is no residual; `Activates` is false where a
// GEMM only ever rounds.
template <class S, int32_t Type, class Io, bool Scaled, bool Activates = true>
class Epilogue {
 public:
  using All = AccumulatorsOf<S>;

  ONEDNN_OPS_INLINE Epilogue(const Params& params, const Tile<int32_t>& tile, Place<S> place,
                             All& acc)
      : params_(params), p_(params.p), tile_(tile), place_(place), acc_(acc) {}

  ONEDNN_OPS_INLINE void finish(int lane) {
    const int n = p_.n;
    if constexpr (Activates) {
      settle<S>(acc_);
      if (!tile_.padding) add_column_terms(lane);
      if constexpr (!Scaled)
        if (!tile_.padding) add_residual<S, Type, Io>(p_, tile_, place_, acc_);
      if (const Matrix& kept = p_.pre_activation; kept.data) {
        store<0, kHalf>(kept, params_.paired ? n >> 1 : n, place_.cols[0]);
        store<kHalf, kHalf>(kept, n, place_.cols[1]);
      }
      const bool gated = p_.gate.layout != kGateNone;
      if (!tile_.padding) activate(gated);
      if (gated) return store<0, kHalf>(p_.out, n >> 1, place_.cols[0] >> !params_.paired);
    }
    store<0, kAll>(p_.out, n, place_.cols[0]);
  }

 private:
  static constexpr int kAll = S::kColFragments, kHalf = kAll / 2;

  // Calls `body(value, fragment, its row)` on `Count` columns of fragments.
  template <int First, int Count, class Body>
  ONEDNN_OPS_INLINE void update(Body body) {
    ONEDNN_OPS_EACH_FRAGMENT
    for (int i = 0; i < S::kRowFragments; ++i) ONEDNN_OPS_EACH_FRAGMENT
    for (int j = First; j < First + Count; ++j) ONEDNN_OPS_EACH_FRAGMENT
    for (int r = 0; r < kFragmentRows; ++r) acc_[i][j][r] = body(acc_[i][j][r], i, j, r);
  }

  ONEDNN_OPS_INLINE void add_column_terms(int lane) {
    const auto combine = [&](const Matrix& terms, auto load, auto step) ONEDNN_OPS_INLINE_LAMBDA {
      if (!terms.data) return;
      float term[kAll];
      ONEDNN_OPS_EACH_FRAGMENT
      for (int j = 0; j < kAll; ++j)
        term[j] = load(terms, offset_of(terms, tile_.group, 0,
                                        min<int>(place_.col_of(j) + lane, int(p_.n) - 1)));
      update<0, kAll>([&](float sum, int, int j, int) { return step(sum, term[j]); });
    };
    if constexpr (Scaled) {
      const auto load = [](const Matrix& m, int64_t at)
                            ONEDNN_OPS_INLINE_LAMBDA { return load_number(m, at); };
      combine(p_.sum_scales[kColumnScale], load, std::multiplies<float>());
      combine(p_.sum_scales[kTensorScaleOfB], load, std::multiplies<float>());
    }
    combine(
        p_.bias,
        [](const Matrix& m, int64_t at) ONEDNN_OPS_INLINE_LAMBDA { return load_one(m, at); },
        std::plus<float>());
  }

  // A gate leaves its results in the first half of the fragments.
  ONEDNN_OPS_INLINE void activate(bool gated) {
    const Gate gate = p_.gate;
    if (gate.layout == kGateInterleaved) deinterleave();
    if (gated && !is_plain(gate)) {
      update<0, kHalf>([&](float g, int, int, int) { return gate_input(gate, g); });
      update<kHalf, kHalf>([&](float u, int, int, int) { return linear_factor(gate, u); });
    }
    if (p_.activation.algorithm != kIdentity) {
      activate<0>();
      if (!gated) activate<kHalf>();
    }
    if (gated)
      update<0, kHalf>([&](float g, int i, int j, int r) { return g * acc_[i][j + kHalf][r]; });
  }

  template <int First>
  ONEDNN_OPS_INLINE void activate() {
    const auto with = [&](auto function, auto...) ONEDNN_OPS_INLINE_LAMBDA {
      update<First, kHalf>([&](float x, int, int, int)
                               ONEDNN_OPS_INLINE_LAMBDA { return function(x); });
    };
    const Eltwise activation = p_.activation;
    if (activation.algorithm == kSwish) {
      ONEDNN_OPS_EACH_FRAGMENT
      for (auto& row : acc_) ONEDNN_OPS_EACH_FRAGMENT
      for (int j = First; j < First + kHalf; ++j)
        swish<S::kLanes>(row[j], activation.alpha * -math::kLog2E);
    } else if (activation.algorithm == kRelu) {
      eltwise::select<kRelu>(activation, with);
    } else if (activation.algorithm == kGeluErf) {
      eltwise::select<kGeluErf>(activation, with);
    } else {
      eltwise::select<kGeluTanh>(activation, with);
    }
  }

  // Moves the even columns to the first half of the fragments, and the odd ones to the second.
  ONEDNN_OPS_INLINE void deinterleave() {
    ONEDNN_OPS_EACH_FRAGMENT
    for (auto& row : acc_) ONEDNN_OPS_EACH_FRAGMENT
    for (int r = 0; r < kFragmentRows; ++r) {
      int parted[kAll] = {};
      ONEDNN_OPS_EACH_FRAGMENT
      for (int j = 0; j < kHalf; ++j)
        ONEDNN_OPS_VISA(
            "mov (M1_NM, %4) %0(0,0)<1> %2(0,0)<2;1,0>\n"
            "mov (M1_NM, %4) %0(0,%4)<1> %3(0,0)<2;1,0>\n"
            "mov (M1_NM, %4) %1(0,0)<1> %2(0,1)<2;1,0>\n"
            "mov (M1_NM, %4) %1(0,%4)<1> %3(0,1)<2;1,0>\n" : "=rw"(parted[j]),
            "=rw"(parted[kHalf + j]) : "rw"(bit_cast<int>(+row[2 * j][r])),
            "rw"(bit_cast<int>(+row[2 * j + 1][r])), "P"(S::kLanes / 2));
      ONEDNN_OPS_EACH_FRAGMENT
      for (int j = 0; j < kAll; ++j) row[j][r] = bit_cast<float>(parted[j]);
    }
  }

  template <int First, int Count>
  ONEDNN_OPS_INLINE void store(const Matrix& to, int cols, int col) const {
    constexpr int kWide = min(Count, Io::kWidestStrip);
    const typename Io::template Strip<short, kWide> at(to, tile_, cols, place_.row, col);
    each<S::kRowFragments * Count / kWide>([&](auto index) ONEDNN_OPS_INLINE_LAMBDA {
      constexpr int i = index / (Count / kWide), j = index % (Count / kWide) * kWide;
      at.template store<i, j>(rounded<Type, kWide>(&acc_[i][First + j]));
    });
  }

  const Params& params_;
  const Gemm& p_;
  const Tile<int32_t>& tile_;
  const Place<S> place_;
  All& acc_;
};

}  // namespace onednn_ops::gpu::xmx
