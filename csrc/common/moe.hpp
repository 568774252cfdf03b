// What an MoE layer does around its products, a short vector of one row at a time.
#pragma once
#include "common/access.hpp"
#include "common/eltwise.hpp"
#include "common/gate.hpp"
#include "common/tiles.hpp"

namespace onednn_ops {

inline constexpr int32_t kSkipped = -1;

ONEDNN_OPS_INLINE int32_t expert_of(const SortSlots& p, int32_t token, int32_t choice) {
  const int64_t id = load_index(p.ids.data, p.ids.type, offset_of(p.ids, 0, token, choice));
  return id >= 0 && id < p.experts ? id : kSkipped;
}

template <int N, class Vectors = AnyVectors>
ONEDNN_OPS_INLINE void gather_vector(const Gather& p, int64_t row, int64_t col) {
  const int count = min<int64_t>(N, p.cols - col);
  float values[N];
  Vectors::load(p.in, p.in_rows[row], col, count, values);
  Vectors::store(p.out, row, col, count, values);
}

template <int N, class Vectors = AnyVectors>
ONEDNN_OPS_INLINE void permute_vector(const Permute& p, int64_t token, int64_t col) {
  const int count = min<int64_t>(N, p.cols - col);
  const int32_t* __restrict const rows = p.row_of_slot + token * p.top_k;
  float values[N];
  Vectors::load(p.in, token, col, count, values);
  for (int64_t choice = 0; choice < p.top_k; ++choice)
    if (rows[choice] != kSkipped) Vectors::store(p.out, rows[choice], col, count, values);
}

// Adds `Slots` of a token's rows. A skipped slot reads row 0, so that no load waits on a branch.
template <int Slots, class Vectors, int N>
ONEDNN_OPS_INLINE void add_slots(const Combine& p, int64_t token, int64_t first, int64_t col,
                                 int count, float (&sums)[N]) {
  int32_t rows[Slots];
  float weights[Slots], values[Slots][N];
#pragma GCC unroll 8
  for (int j = 0; j < Slots; ++j)
    rows[j] = p.row_of_slot[token * p.top_k + first + j], weights[j] = 1;
  if (p.weights.data) AnyVectors::load(p.weights, token, first, Slots, weights);
#pragma GCC unroll 8
  for (int j = 0; j < Slots; ++j) Vectors::load(p.in, max(rows[j], 0), col, count, values[j]);
#pragma GCC unroll 8
  for (int j = 0; j < Slots; ++j) {
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i)
      sums[i] = rows[j] == kSkipped ? sums[i] : sums[i] + weights[j] * values[j][i];
  }
}

template <int N, class Vectors = AnyVectors>
ONEDNN_OPS_INLINE void combine_vector(const Combine& p, int64_t token, int64_t col) {
  const int count = min<int64_t>(N, p.cols - col);
  float sums[N] = {};
  int64_t first = 0;
  if constexpr (!std::is_same_v<Vectors, AnyVectors>) {
    for (; first + 8 <= p.top_k; first += 8)
      add_slots<8, Vectors>(p, token, first, col, count, sums);
    for (; first + 2 <= p.top_k; first += 2)
      add_slots<2, Vectors>(p, token, first, col, count, sums);
  }
  for (; first < p.top_k; ++first) add_slots<1, Vectors>(p, token, first, col, count, sums);
  Vectors::store(p.out, token, col, count, sums);
}

// One slot of a GateBackward. The gradient of its routing weight is <grad_out, expert's result>,
// which equals <grad, second GEMM's input> + <grad_out, down_bias>. So that result is not kept.
template <class Vectors = AnyVectors>
class SlotBackward {
 public:
  ONEDNN_OPS_INLINE SlotBackward(const GateBackward& p, int64_t slot)
      : p_(p), place_(divide(slot, p.top_k)), row_(p.row_of_slot[slot]) {
    weight_ = load_one(p.weights, offset_in(p.weights));
  }

  ONEDNN_OPS_INLINE int32_t row() const { return row_; }
  ONEDNN_OPS_INLINE bool skipped() const { return row_ == kSkipped; }

  // Stores a vector of the results, and adds its terms of the weight's gradient to `terms`.
  template <int N>
  ONEDNN_OPS_INLINE void run(int64_t col, float (&terms)[N]) const {
    const int count = min<int64_t>(N, p_.cols - col);
    const bool gated = p_.gate.layout != kGateNone;
    float g[N], u[N], grad[N], inputs[N], values[N], slopes[N];
    // Without `grad`, only `weighted` is wanted, and any values will do.
    Vectors::load(p_.grad.data ? Matrix(p_.grad) : Matrix(p_.pre_activation), row_, col, count,
                  grad);
    load_pre_activation(col, count, g, u);
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) inputs[i] = gate_input(p_.gate, g[i]);
    activate_with_slopes(p_.activation, inputs, values, slopes);

    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) {
      const GateGradients back =
          through_gate(p_.gate, gated, g[i], u[i], values[i], slopes[i], weight_ * grad[i]);
      terms[i] += i < count ? grad[i] * back.result : 0.f;
      g[i] = back.g, u[i] = back.u, values[i] = weight_ * back.result;
    }
    if (p_.grad_pre_activation.data) store_grad_pre_activation(col, count, g, u);
    if (p_.weighted.data) Vectors::store(p_.weighted, row_, col, count, values);
  }

  // Starts to bring a later vector's inputs into the cache.
  ONEDNN_OPS_INLINE void prefetch(int64_t col) const {
    if (col >= p_.cols) return;
    const bool interleaved = p_.gate.layout == kGateInterleaved;
    prefetch_vector(p_.pre_activation, row_, col << interleaved);
    if (p_.gate.layout == kGateHalves) prefetch_vector(p_.pre_activation, row_, col + p_.cols);
    if (p_.grad.data) prefetch_vector(p_.grad, row_, col);
  }

  ONEDNN_OPS_INLINE bool has_bias_terms() const {
    return p_.down_bias.data && p_.grad_weights.data;
  }

  ONEDNN_OPS_INLINE int64_t find_expert() const {
    int64_t low = 0;
    for (int64_t high = p_.groups.count - 1; low < high;) {
      const int64_t middle = (low + high) >> 1;
      const bool before = load_index(p_.groups.ends, p_.groups.type, middle) <= row_;
      low = before ? middle + 1 : low;
      high = before ? high : middle;
    }
    return low;
  }

  template <int N>
  ONEDNN_OPS_INLINE void add_bias_terms(int64_t expert, int64_t col, float (&terms)[N]) const {
    const int count = min<int64_t>(N, p_.out_cols - col);
    float grad[N], bias[N];
    AnyVectors::load(p_.grad_out, place_.quotient, col, count, grad);
    AnyVectors::load(p_.down_bias, expert, col, count, bias);
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) terms[i] += grad[i] * bias[i];
  }

  ONEDNN_OPS_INLINE void finish(float sum_of_terms) const {
    const float total[] = {sum_of_terms};
    if (p_.grad_weights.data) store_vector(p_.grad_weights, offset_in(p_.grad_weights), 1, total);
    store_row_weight();
  }

  ONEDNN_OPS_INLINE void store_row_weight() const {
    if (p_.row_weights && !skipped()) p_.row_weights[row_] = weight_;
  }

 private:
  ONEDNN_OPS_INLINE int64_t offset_in(const Matrix& by_slot) const {
    return offset_of(by_slot, 0, place_.quotient, place_.remainder);
  }

  template <int N>
  ONEDNN_OPS_INLINE void load_pre_activation(int64_t col, int count, float (&g)[N],
                                             float (&u)[N]) const {
    const Matrix& from = p_.pre_activation;
    if (p_.gate.layout == kGateInterleaved) {
      float pairs[2 * N];
      Vectors::load(from, row_, 2 * col, 2 * count, pairs);
      ONEDNN_OPS_EACH_LANE
      for (int i = 0; i < N; ++i) g[i] = pairs[2 * i], u[i] = pairs[2 * i + 1];
      return;
    }
    Vectors::load(from, row_, col, count, g);
    Vectors::load(from, row_, p_.gate.layout == kGateHalves ? col + p_.cols : col, count, u);
  }

  template <int N>
  ONEDNN_OPS_INLINE void store_grad_pre_activation(int64_t col, int count, const float (&g)[N],
                                                   const float (&u)[N]) const {
    const Matrix& to = p_.grad_pre_activation;
    if (p_.gate.layout == kGateInterleaved) {
      float pairs[2 * N];
      ONEDNN_OPS_EACH_LANE
      for (int i = 0; i < N; ++i) pairs[2 * i] = g[i], pairs[2 * i + 1] = u[i];
      return Vectors::store(to, row_, 2 * col, 2 * count, pairs);
    }
    Vectors::store(to, row_, col, count, g);
    if (p_.gate.layout == kGateHalves) Vectors::store(to, row_, col + p_.cols, count, u);
  }

  const GateBackward& p_;
  const Division<int64_t> place_;  // the token, and which of its choices
  const int32_t row_;
  float weight_;
};

}  // namespace onednn_ops
