#include "cpu/unit_blocks.hpp"

#include <algorithm>

namespace onednn_ops::cpu::blocked {
namespace {

// Gradients often have a few values too small for pairs, and floats are several times slower. So
// such a block is lifted until the least subnormal, 2^-133, is 2^-56, and its sums come down again.
constexpr float kLift = 0x1p77f;

void lift(float* pairs) {
  const Words both = Words(load(pairs));
  const Vec low = Vec(both << 16) * kLift, high = Vec(both & 0xffff0000) * kLift;
  store(pairs, Vec(BFloat16Pairs::Pairing{}(low, high)));
}

// Notes whether all values are under 2^20, which keeps the lifted sums of a block finite.
class Headroom {
 public:
  void operator()(const float* pairs) {
    large_ |= Words((Halves(load(pairs)) & 0x7fff) >= (127 + 20) << 7);
  }
  bool suffices() const { return !any(large_); }

 private:
  static_assert(2 * kDepth <= 1 << 10);
  Words large_ = {};
};

}  // namespace

template <class Body>
void UnitBlocks::each_vector_of_a(Body body) const {
  for (int row = 0; row < rows_; ++row)
    for (int pair = 0; pair < pairs_; pair += kLanes) body(a_.at(row, pair));
}

template <class Body>
void UnitBlocks::each_vector_of_b(Body body) const {
  for (int col = 0; col < cols_; col += kLanes)
    for (int pair = 0; pair < pairs_; ++pair) body(b_.at(pair, col));
}

bool UnitBlocks::pack_a(const Part& a) {
  rows_ = a.rows, pairs_ = paired_depth(a.cols);
  a_lifted_ = !pack_pairs<BFloat16Pairs>(a, true, a_);
  for (int row = 0; row < rows_; ++row)
    std::fill_n(a_.at(row, 0) + pairs_, steps() * kUnitSide - pairs_, 0.f);
  if (!a_lifted_) return true;
  Headroom headroom;
  each_vector_of_a([&](float* pairs) { headroom(pairs), lift(pairs); });
  // Any other operand may have lost bits.
  return a.is_plain() && headroom.suffices();
}

bool UnitBlocks::pack_b(const Part& b) {
  cols_ = b.cols;
  b_lifted_ = !pack_pairs<BFloat16Pairs>(b, false, b_);
  for (int col = 0; col < cols_; col += kMicroCols)
    std::fill_n(b_.at(pairs_, col), (steps() * kUnitSide - pairs_) * PackedB::kPitch, 0.f);
  if (!a_lifted_ && !b_lifted_) return true;
  adds_outside_ = true;
  if (b_lifted_ && (a_lifted_ || !b.is_plain())) return false;
  Headroom headroom;
  each_vector_of_b([&](float* pairs) { headroom(pairs); });
  if (b_lifted_) {
    each_vector_of_a([&](float* pairs) { headroom(pairs); });
    each_vector_of_b(lift);
  }
  return headroom.suffices();
}

void UnitBlocks::multiply(int row, int rows, Sums sums, bool first, Lookahead& ahead) const {
  const float factor = a_lifted_ || b_lifted_ ? 1 / kLift : 1;
  for (int col = 0; col < cols_; col += kUnitBlock) {
    const UnitOperands operands{a_.at(row, 0), PackedA::kPitch, 1,         0,
                                b_.at(0, col), PackedB::kPitch, kUnitSide, steps()};
    const int cols = lesser(kUnitBlock, cols_ - col);
    if (!adds_outside_) {
      multiply_on_unit(operands, rows, cols, {sums.at(0, col), sums.pitch}, !first, ahead);
      continue;
    }
    alignas(kCacheLine) float values[kUnitBlock * kUnitBlock];
    const Sums more{values, kUnitBlock};
    multiply_on_unit(operands, rows, cols, more, false, ahead);
    for (int i = 0; i < rows; ++i)
      for (int j = 0; j < cols; j += kLanes) {
        float* const sum = sums.at(i, col + j);
        store(sum, (first ? Vec{} : load(sum)) + load(more.at(i, j)) * factor);
      }
  }
}

}  // namespace onednn_ops::cpu::blocked
