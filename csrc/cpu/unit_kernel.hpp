// The micro-kernel of the matrix unit: up to 32 x 32 sums of packed pairs of bfloat16.
#pragma once
#include "cpu/lookahead.hpp"
#include "cpu/matrix_unit.hpp"
#include "cpu/sums.hpp"

namespace onednn_ops::cpu {

inline constexpr int kUnitBlock = 2 * kUnitSide;
// With fewer rows of a, the kernels that pack nothing are faster.
inline constexpr int kFewestUnitRows = 8;

// Both operands have whole steps of kUnitSide pairs. Distances are in words.
struct UnitOperands {
  // A row of pairs for each row of sums. It should be in L1. Each of its `terms` is multiplied.
  const float* left;
  int left_pitch, terms, terms_apart;
  // A row for each pair of k, which streams from L2. Its second kUnitSide columns lie apart.
  const float* right;
  int right_pitch, halves_apart;
  int steps;
};

// Writes Rows x Cols whole registers of sums.
template <int Rows, int Cols>
[[gnu::noinline]] void unit_kernel(const UnitOperands& operands, Sums sums, bool adds,
                                   Lookahead& ahead) {
  using Unit = MatrixUnit;
  constexpr int kLeft = 4, kRight = 6;  // the sums have the registers before them
  const auto each_sum = [&](auto body) ONEDNN_OPS_INLINE_LAMBDA {
    body(std::integral_constant<int, 0>{}, sums.at(0, 0));
    if (Cols > 1) body(std::integral_constant<int, 1>{}, sums.at(0, kUnitSide));
    if (Rows > 1) body(std::integral_constant<int, 2>{}, sums.at(kUnitSide, 0));
    if (Rows * Cols == 4) body(std::integral_constant<int, 3>{}, sums.at(kUnitSide, kUnitSide));
  };
  each_sum([&](auto sum, float* at) ONEDNN_OPS_INLINE_LAMBDA {
    adds ? Unit::load<sum>(at, sums.pitch) : Unit::zero<sum>();
  });

  const UnitOperands o = operands;
  Prefetcher prefetcher = ahead.current();
  const int rate = ahead.rate;
  for (int step = 0; step < o.steps; ++step) {
    const float* const right = o.right + step * kUnitSide * o.right_pitch;
    const float* left = o.left + step * kUnitSide;
    Unit::stream<kRight>(right, o.right_pitch);
    if (Cols > 1) Unit::stream<kRight + 1>(right + o.halves_apart, o.right_pitch);
    for (int term = 0; term < o.terms; ++term, left += o.terms_apart) {
      Unit::load<kLeft>(left, o.left_pitch);
      Unit::add_products<0, kLeft, kRight>();
      if (Cols > 1) Unit::add_products<1, kLeft, kRight + 1>();
      if (Rows == 1) continue;
      Unit::load<kLeft + 1>(left + kUnitSide * o.left_pitch, o.left_pitch);
      Unit::add_products<2, kLeft + 1, kRight>();
      if (Cols > 1) Unit::add_products<3, kLeft + 1, kRight + 1>();
    }
    prefetcher.advance(rate);
  }
  ahead.queue[ahead.done] = prefetcher;
  each_sum([&](auto sum, float* at) ONEDNN_OPS_INLINE_LAMBDA { Unit::store<sum>(at, sums.pitch); });
}

inline void multiply_on_unit(const UnitOperands& operands, int rows, int cols, Sums sums, bool adds,
                             Lookahead& ahead) {
  with_constant<2>(ceil_div(rows, kUnitSide), [&](auto height) {
    with_constant<2>(ceil_div(cols, kUnitSide),
                     [&](auto width) { unit_kernel<height, width>(operands, sums, adds, ahead); });
  });
}

}  // namespace onednn_ops::cpu
