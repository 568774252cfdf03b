// The epilogue in registers: column scales, a bias, the usual activations and both gates.
//
// Half of a sub-group's fragments begin at one column, and the rest at another. For a gate in
// halves those are the gate's and the linear term's, so a tile makes both in one pass.
#pragma once
#include "common/numbers.hpp"
#include "sycl/gemm/common/activations.hpp"
#include "sycl/gemm/common/operands.hpp"
#include "sycl/gemm/common/schedule.hpp"
#include "sycl/gemm/xe/blocks.hpp"
#include "sycl/gemm/xmx/grid.hpp"

namespace onednn_ops::gpu::xe {

struct Params {
  Gemm p;
  bool paired;  // it has a gate in halves, in one pass
};

// The rules of block loads and stores. A pitch of exactly 2^24 is known to fail on Xe2.
inline bool is_surface(const Lines& lines, int bits = 16) {
  constexpr int64_t kMax = 1 << 24;
  const int64_t width = lines.length * bits / 8;
  return lines.aligned(64, 16) && width >= 64 && width % 4 == 0 && width <= lines.pitch_bytes &&
         lines.pitch_bytes < kMax && lines.count <= kMax;
}

inline bool finishes_in_registers(const Gemm& p) {
  const auto can_store = [&](const Matrix& to, int64_t cols) {
    return to.type == p.a.type &&
           is_surface(Lines::of(to, p.m, cols, p.ragged == kRaggedRows, false));
  };
  const auto is_one_row = [&](const Matrix& m) { return !m.data || !m.row_stride || p.m == 1; };
  const bool has_more = p.residual.data || p.out_scale.data || p.out_zero_point.data ||
                        p.out_format != kFormatNone || p.sum_scales[kRowScale].data ||
                        p.sum_scales[kTensorScaleOfA].data;
  return !has_more && p.groups.count <= kMaxGroupsForOwnTiles &&
         FusedActivations::has(p.activation.algorithm) &&
         can_store(p.out, p.n >> (p.gate.layout != kGateNone)) &&
         (!p.pre_activation.data || can_store(p.pre_activation, p.n)) && is_one_row(p.bias) &&
         is_float(p.bias.type) && is_one_row(p.sum_scales[kColumnScale]) &&
         is_one_row(p.sum_scales[kTensorScaleOfB]);
}

// One group's matrix, up to `lines` lines of `length` elements.
template <int Bits = 16>
ONEDNN_OPS_INLINE Surface surface_of(const Matrix& matrix, int group, bool dense_rows, int length,
                                     int lines) {
  const int pitch = dense_rows ? matrix.row_stride : matrix.col_stride;
  return {static_cast<char*>(matrix.data) + (group * matrix.group_stride * Bits >> 3),
          length * Bits >> 3, lines, pitch * Bits >> 3};
}

// A gate in halves has the tiles that it would have without one, at half their columns.
ONEDNN_OPS_INLINE Gemm without_gate(Gemm p) { return p.gate.layout = kGateNone, p; }

// A SYCL launch has fewer than 2^31 work-items.
template <class S>
bool fits_one_launch(const Gemm& p) {
  return S::kTiling.max_tiles(without_gate(p)) <= INT32_MAX / S::kWorkItems;
}

template <class Kernel, class S, class OwnParams>
void launch_fused(void* queue, const OwnParams& params) {
  launch_each_tile<Kernel, S>(queue, params, S::kTiling.max_tiles(without_gate(params.p)));
}

template <class S>
ONEDNN_OPS_INLINE bool find_fused_tile(const Params& params, sycl::nd_item<1> item,
                                       Tile<int32_t>& tile) {
  if (!find_own_tile(without_gate(params.p), S::kTiling, item, tile)) return false;
  tile.col >>= params.paired, tile.cols >>= params.paired;
  return true;
}

// The compiler's own instructions take one register each, where the hardware's can take two.
#define ONEDNN_OPS_ON_FRAGMENT(TWO) TWO(0) TWO(2) TWO(4) TWO(6)

template <int Rows, int Cols>
ONEDNN_OPS_INLINE void clear(Accumulators (&acc)[Rows][Cols]) {
#define ZERO(r) "mov (M1_NM, 32) %0(" #r ",0)<1> 0x0:f\n"
  ONEDNN_OPS_EACH_FRAGMENT
  for (int i = 0; i < Rows * Cols; ++i)
    ONEDNN_OPS_VISA(ONEDNN_OPS_ON_FRAGMENT(ZERO) : "=rw"(acc[i / Cols][i % Cols]));
#undef ZERO
}

// x / (1 + 2^(rate * x)). A 16-bit result needs none of math::logistic's care for the last bits.
ONEDNN_OPS_INLINE void swish([[maybe_unused]] Accumulators& x, [[maybe_unused]] float rate) {
#define SWISH(r)                          \
  "mul (M1_NM, 32) T(" #r ",0)<1> %0(" #r \
  ",0)<1;1,0> %1(0,0)<0;1,0>\n"           \
  "exp (M1_NM, 32) T(" #r ",0)<1> T(" #r  \
  ",0)<1;1,0>\n"                          \
  "add (M1_NM, 32) T(" #r ",0)<1> T(" #r  \
  ",0)<1;1,0> 0x3f800000:f\n"             \
  "inv (M1_NM, 32) T(" #r ",0)<1> T(" #r  \
  ",0)<1;1,0>\n"                          \
  "mul (M1_NM, 32) %0(" #r ",0)<1> %0(" #r ",0)<1;1,0> T(" #r ",0)<1;1,0>\n"
  ONEDNN_OPS_VISA("{\n.decl T v_type=G type=f num_elts=128 align=GRF\n" ONEDNN_OPS_ON_FRAGMENT(
      SWISH) "}\n" : "+rw"(x) : "rw.u"(rate));
#undef SWISH
}
#undef ONEDNN_OPS_ON_FRAGMENT

// Where a sub-group's accumulators lie in the GEMM.
template <class S>
struct Place {
  static constexpr int kHalf = max(S::kColFragments / 2, 1);  // fragments
  int row, cols[2];
  bool inside;

  ONEDNN_OPS_INLINE Place(const Gemm& p, bool paired, const Tile<int32_t>& tile,
                          unsigned sub_group) {
    const int first_row = S::first_row(sub_group), first_col = S::first_col(sub_group) >> paired;
    row = tile.row + first_row, cols[0] = tile.col + first_col;
    cols[1] = cols[0] + (paired ? int(p.n) >> 1 : S::kSubCols / 2);
    inside = first_row < tile.rows && first_col < tile.cols;
  }

  ONEDNN_OPS_INLINE int col_of(int fragment) const {
    return cols[fragment / kHalf] + fragment % kHalf * S::kLanes;
  }
};

// `Scaled` is for a quantized b, and `Activates` is false where a GEMM only ever rounds.
template <class S, int32_t Type, bool Scaled, bool Activates = true>
class Epilogue {
 public:
  using All = Accumulators[S::kRowFragments][S::kColFragments];

  ONEDNN_OPS_INLINE Epilogue(const Params& params, const Tile<int32_t>& tile, Place<S> place,
                             All& acc)
      : params_(params), p_(params.p), tile_(tile), place_(place), acc_(acc) {}

  ONEDNN_OPS_INLINE void finish(int lane) {
    const int n = p_.n;
    if constexpr (Activates) {
      if (!tile_.padding) add_column_terms(lane);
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
    if (gated && (gate.limit != math::kInfinity || gate.linear_offset != 0)) {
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
      for (int j = First; j < First + kHalf; ++j) swish(row[j], activation.alpha * -math::kLog2E);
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
            "mov (M1_NM, 8) %0(0,0)<1> %2(0,0)<2;1,0>\n"
            "mov (M1_NM, 8) %0(0,8)<1> %3(0,0)<2;1,0>\n"
            "mov (M1_NM, 8) %1(0,0)<1> %2(0,1)<2;1,0>\n"
            "mov (M1_NM, 8) %1(0,8)<1> %3(0,1)<2;1,0>\n" : "=rw"(parted[j]),
            "=rw"(parted[kHalf + j]) : "rw"(bit_cast<int>(+row[2 * j][r])),
            "rw"(bit_cast<int>(+row[2 * j + 1][r])));
      ONEDNN_OPS_EACH_FRAGMENT
      for (int j = 0; j < kAll; ++j) row[j][r] = bit_cast<float>(parted[j]);
    }
  }

  // Two neighbouring fragments go in one message, whose rows are whole cache lines.
  template <int First, int Count>
  ONEDNN_OPS_INLINE void store(const Matrix& to, int cols, int col) const {
    constexpr int kWide = min(Count, 2);
    const BlockCursor<16, 16 * kWide, kFragmentRows> at(
        surface_of(to, tile_.group, true, cols, tile_.row + tile_.rows), col, place_.row);
    each<S::kRowFragments * Count / kWide>([&](auto index) ONEDNN_OPS_INLINE_LAMBDA {
      constexpr int i = index / (Count / kWide), j = index % (Count / kWide) * kWide;
      VectorOf<short, kFragmentRows * kWide> rounded;
      ONEDNN_OPS_EACH_FRAGMENT
      for (int e = 0; e < kFragmentRows * kWide; ++e)
        rounded[e] = isa::round<Type>(acc_[i][First + j + e % kWide][e / kWide]);
      at.template store<16 * j, kFragmentRows * i>(rounded);
    });
  }

  const Params& params_;
  const Gemm& p_;
  const Tile<int32_t>& tile_;
  const Place<S> place_;
  All& acc_;
};

}  // namespace onednn_ops::gpu::xe
