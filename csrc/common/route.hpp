// A router's choice of experts for one token, and its backward pass. `Lanes` share the token: a
// GPU's sub-group, or one CPU thread. Lane i has the experts and the choices i, i + count, ...
#pragma once
#include "common/access.hpp"
#include "common/math.hpp"

namespace onednn_ops {

// An integer that sorts as the value does, with NaN first as in torch. None is kOutOfRunning.
inline constexpr uint32_t kOutOfRunning = 0, kSignBit = 1u << 31;
ONEDNN_OPS_INLINE uint32_t rank_of(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value), size = bits & ~kSignBit;
  return size > bit_cast<uint32_t>(math::kInfinity) ? ~0u
         : bits & kSignBit                          ? kSignBit - size
                                                    : kSignBit + size;
}
ONEDNN_OPS_INLINE float value_of(uint32_t rank) {
  return bit_cast<float>(rank >= kSignBit ? rank - kSignBit : (kSignBit - rank) | kSignBit);
}

// A score is exp(exponent - top) * factor / total. A sigmoid has that form too, so that chosen
// scores which all underflow still give their shares.
struct Scores {
  bool sigmoid;
  float top = 0, total = 1;

  ONEDNN_OPS_INLINE float exponent(float logit) const { return sigmoid ? min(logit, 0.f) : logit; }
  ONEDNN_OPS_INLINE float term(float logit) const {
    const float power = math::exp(exponent(logit) - top);
    return sigmoid ? power * math::logistic(math::abs(logit)) : power;
  }
  ONEDNN_OPS_INLINE float operator()(float logit) const { return term(logit) / total; }
  // The derivative of a term's logarithm.
  ONEDNN_OPS_INLINE float slope(float logit) const { return sigmoid ? math::logistic(-logit) : 1; }
};

template <class Lanes>
class RoutedToken {
 public:
  ONEDNN_OPS_INLINE RoutedToken(const OnednnOpsRouter& router, Lanes lanes, int64_t token)
      : r_(router), lanes_(lanes), token_(token), ids_(router.ids + token * router.top_k) {}

  ONEDNN_OPS_INLINE void forward(const Route& p) const {
    const bool compares_scores = p.bias.data || p.groups > 1;
    const Scores all = compares_scores || !r_.renormalize ? over_all() : Scores{!!r_.sigmoid};
    uint32_t* const ranks = p.ranks + token_ * (r_.experts + p.groups);
    // Logits rank as their scores do, and do not tie where those saturate.
    each(r_.experts, [&](int32_t e) ONEDNN_OPS_INLINE_LAMBDA {
      const float value = logit(e);
      ranks[e] =
          rank_of(p.bias.data ? all(value) + load_one(p.bias, e * p.bias.col_stride) : value);
    });
    if (p.top_groups < p.groups) keep_best_groups(p, all, ranks);
    for (int32_t choice = 0; choice < r_.top_k; ++choice) {
      const int32_t expert = take_best(ranks, r_.experts);
      if (choice % lanes_.count() == lanes_.id()) ids_[choice] = expert;
    }

    const Scores scores = r_.renormalize ? over_chosen() : all;
    // A NaN that made every biased score NaN may not be among the chosen.
    const float scale = all.total == all.total ? r_.scale : math::kNan;
    each(r_.top_k, [&](int32_t choice) ONEDNN_OPS_INLINE_LAMBDA {
      p.weights[token_ * r_.top_k + choice] = scale * scores(chosen_logit(choice));
    });
  }

  ONEDNN_OPS_INLINE void backward(const RouteBackward& p) const {
    const Scores scores = r_.renormalize ? over_chosen() : over_all();
    const auto grad = [&](int32_t choice) ONEDNN_OPS_INLINE_LAMBDA {
      return load_one(p.grad, offset_of(p.grad, 0, token_, choice));
    };
    float through_total = 0;
    if (r_.renormalize || !r_.sigmoid) {
      each(r_.top_k, [&](int32_t choice) ONEDNN_OPS_INLINE_LAMBDA {
        through_total += scores(chosen_logit(choice)) * grad(choice);
      });
      through_total = lanes_.sum(through_total);
    }
    const bool all_count = !r_.renormalize && !r_.sigmoid;
    each(r_.experts, [&](int32_t e) ONEDNN_OPS_INLINE_LAMBDA {
      int32_t found = -1;
      for (int32_t choice = 0; choice < r_.top_k; ++choice)
        found = ids_[choice] == e ? choice : found;
      float result[1] = {};
      if (found >= 0 || all_count) {
        const float value = logit(e), own = found >= 0 ? grad(found) : 0.f;
        result[0] = r_.scale * scores(value) * scores.slope(value) * (own - through_total);
      }
      store_vector(p.out, offset_of(p.out, 0, token_, e), 1, result);
    });
  }

 private:
  template <class Body>
  ONEDNN_OPS_INLINE void each(int32_t count, Body body) const {
    for (int32_t i = lanes_.id(); i < count; i += lanes_.count()) body(i);
  }

  ONEDNN_OPS_INLINE float logit(int64_t expert) const {
    return load_one(r_.logits, offset_of(r_.logits, 0, token_, expert));
  }

  // The ids that reach a backward pass have been in the user's hands.
  ONEDNN_OPS_INLINE float chosen_logit(int32_t choice) const {
    return logit(clamp<int64_t>(ids_[choice], 0, r_.experts - 1));
  }

  template <class LogitAt>
  ONEDNN_OPS_INLINE Scores normalized(int32_t count, LogitAt logit_at) const {
    Scores scores{!!r_.sigmoid};
    uint32_t top = kOutOfRunning;
    each(count, [&](int32_t i) ONEDNN_OPS_INLINE_LAMBDA {
      top = max(top, rank_of(scores.exponent(logit_at(i))));
    });
    scores.top = value_of(lanes_.max(top));
    float total = 0;
    each(count, [&](int32_t i) ONEDNN_OPS_INLINE_LAMBDA { total += scores.term(logit_at(i)); });
    scores.total = lanes_.sum(total);
    return scores;
  }

  ONEDNN_OPS_INLINE Scores over_all() const {
    if (r_.sigmoid) return {true};
    return normalized(r_.experts, [&](int32_t e) ONEDNN_OPS_INLINE_LAMBDA { return logit(e); });
  }

  ONEDNN_OPS_INLINE Scores over_chosen() const {
    return normalized(
        r_.top_k, [&](int32_t choice) ONEDNN_OPS_INLINE_LAMBDA { return chosen_logit(choice); });
  }

  // The first index of the highest rank, which is then out of the running.
  ONEDNN_OPS_INLINE int32_t take_best(uint32_t* ranks, int32_t count) const {
    uint32_t best = kOutOfRunning, index = count;
    each(count, [&](int32_t i) ONEDNN_OPS_INLINE_LAMBDA {
      index = ranks[i] > best ? i : index;
      best = max(best, ranks[i]);
    });
    const uint32_t winner = ~lanes_.max(best == lanes_.max(best) ? ~index : 0u);
    if (winner == index) ranks[winner] = kOutOfRunning;
    return winner;
  }

  // Here a lane has groups, and so works on other lanes' experts.
  ONEDNN_OPS_INLINE void keep_best_groups(const Route& p, Scores all, uint32_t* ranks) const {
    const int32_t size = divide(r_.experts, p.groups).quotient;
    uint32_t* const of_groups = ranks + r_.experts;
    const auto score = [&](uint32_t rank) ONEDNN_OPS_INLINE_LAMBDA {
      return p.bias.data ? value_of(rank) : all(value_of(rank));
    };
    lanes_.barrier();
    each(p.groups, [&](int32_t group) ONEDNN_OPS_INLINE_LAMBDA {
      uint32_t first = kOutOfRunning, second = kOutOfRunning;
      for (int32_t e = group * size; e < (group + 1) * size; ++e) {
        second = max(second, min(first, ranks[e]));
        first = max(first, ranks[e]);
      }
      of_groups[group] = rank_of(score(first) + (size > 1 ? score(second) : 0.f));
    });
    for (int32_t kept = 0; kept < p.top_groups; ++kept) take_best(of_groups, p.groups);
    each(p.groups, [&](int32_t group) ONEDNN_OPS_INLINE_LAMBDA {
      if (of_groups[group] == kOutOfRunning) return;  // it was taken, so it counts
      for (int32_t e = group * size; e < (group + 1) * size; ++e) ranks[e] = kOutOfRunning;
    });
    lanes_.barrier();
  }

  const OnednnOpsRouter& r_;
  const Lanes lanes_;
  const int64_t token_;
  int64_t* const ids_;
};

}  // namespace onednn_ops
