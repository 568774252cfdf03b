// The micro-kernel of AMX: up to 32 x 32 accumulators of packed pairs of bfloat16.
#pragma once
#include "cpu/gemm/accumulators.hpp"
#include "cpu/gemm/prefetch.hpp"
#include "cpu/simd/amx.hpp"

namespace onednn_ops::cpu {

inline constexpr int kAmxBlock = 2 * kAmxSide;
// With fewer rows of a, the GEMV kernels are faster.
inline constexpr int kMinAmxRows = 8;

// Both operands have whole steps of kAmxSide pairs. Distances are in words.
struct AmxOperands {
  // A row of pairs for each row of accumulators. It should be in L1. Each of its `terms` is
  // multiplied.
  const float* left;
  int left_pitch, terms, terms_apart;
  // A row for each pair of k, which streams from L2. Its second kAmxSide columns lie apart.
  const float* right;
  int right_pitch, halves_apart;
  int steps;
};

// Writes Rows x Cols whole registers of accumulators.
template <int Rows, int Cols>
[[gnu::noinline]] void amx_microkernel(const AmxOperands& operands, Accumulators acc, bool adds,
                                       PrefetchPlan& ahead) {
  constexpr int kLeft = 4, kRight = 6;  // the accumulators take the first tile registers
  const auto each_sum = [&](auto body) ONEDNN_OPS_INLINE_LAMBDA {
    body(std::integral_constant<int, 0>{}, acc.at(0, 0));
    if (Cols > 1) body(std::integral_constant<int, 1>{}, acc.at(0, kAmxSide));
    if (Rows > 1) body(std::integral_constant<int, 2>{}, acc.at(kAmxSide, 0));
    if (Rows * Cols == 4) body(std::integral_constant<int, 3>{}, acc.at(kAmxSide, kAmxSide));
  };
  each_sum([&](auto sum, float* at) ONEDNN_OPS_INLINE_LAMBDA {
    adds ? Amx::load<sum>(at, acc.pitch) : Amx::zero<sum>();
  });

  const AmxOperands o = operands;
  Prefetcher prefetcher = ahead.current();
  const int rate = ahead.rate;
  for (int step = 0; step < o.steps; ++step) {
    const float* const right = o.right + step * kAmxSide * o.right_pitch;
    const float* left = o.left + step * kAmxSide;
    Amx::stream<kRight>(right, o.right_pitch);
    if (Cols > 1) Amx::stream<kRight + 1>(right + o.halves_apart, o.right_pitch);
    for (int term = 0; term < o.terms; ++term, left += o.terms_apart) {
      Amx::load<kLeft>(left, o.left_pitch);
      Amx::add_products<0, kLeft, kRight>();
      if (Cols > 1) Amx::add_products<1, kLeft, kRight + 1>();
      if (Rows == 1) continue;
      Amx::load<kLeft + 1>(left + kAmxSide * o.left_pitch, o.left_pitch);
      Amx::add_products<2, kLeft + 1, kRight>();
      if (Cols > 1) Amx::add_products<3, kLeft + 1, kRight + 1>();
    }
    prefetcher.advance(rate);
  }
  ahead.queue[ahead.done] = prefetcher;
  each_sum([&](auto sum, float* at) ONEDNN_OPS_INLINE_LAMBDA { Amx::store<sum>(at, acc.pitch); });
}

inline void multiply_on_amx(const AmxOperands& operands, int rows, int cols, Accumulators acc,
                            bool adds, PrefetchPlan& ahead) {
  with_constant<2>(ceil_div(rows, kAmxSide), [&](auto height) {
    with_constant<2>(ceil_div(cols, kAmxSide), [&](auto width) {
      amx_microkernel<height, width>(operands, acc, adds, ahead);
    });
  });
}

}  // namespace onednn_ops::cpu
