#include "cpu/gemm/amx_gemm.hpp"

#include <algorithm>

namespace onednn_ops::cpu::blocked {
namespace {

// AMX flushes subnormals, and gradients often have a few tiny values. The float32 path is several
// times slower, so such a block is scaled up ("lifted") by 2^77, which takes the least subnormal to
// 2^-56, and its accumulators are scaled down again.
constexpr float kLift = 0x1p77f;

void lift(float* pairs) {
  const Words both = Words(load(pairs));
  const Vec low = Vec(both << 16) * kLift, high = Vec(both & 0xffff0000) * kLift;
  store(pairs, Vec(BFloat16Pairs::Pairing{}(low, high)));
}

// Notes whether all values are under 2^20, which keeps the lifted accumulators of a block finite.
class Headroom {
 public:
  void operator()(const float* pairs) {
    large_ |= Words((Halves(load(pairs)) & 0x7fff) >= (127 + 20) << 7);
  }
  bool suffices() const { return !any(large_); }

 private:
  static_assert(2 * kBlockK <= 1 << 10);
  Words large_ = {};
};

}  // namespace

template <class Body>
void AmxBlocks::each_vector_of_a(Body body) const {
  for (int row = 0; row < rows_; ++row)
    for (int pair = 0; pair < pairs_; pair += kLanes) body(a_.at(row, pair));
}

template <class Body>
void AmxBlocks::each_vector_of_b(Body body) const {
  for (int col = 0; col < cols_; col += kLanes)
    for (int pair = 0; pair < pairs_; ++pair) body(b_.at(pair, col));
}

bool AmxBlocks::pack_a(const Part& a) {
  rows_ = a.rows, pairs_ = paired_k_size(a.cols);
  a_lifted_ = !pack_pairs<BFloat16Pairs>(a, true, a_);
  for (int row = 0; row < rows_; ++row)
    std::fill_n(a_.at(row, 0) + pairs_, steps() * kAmxSide - pairs_, 0.f);
  if (!a_lifted_) return true;
  Headroom headroom;
  each_vector_of_a([&](float* pairs) { headroom(pairs), lift(pairs); });
  // An operand that was not bfloat16 may already have lost bits in packing.
  return a.is_plain() && headroom.suffices();
}

bool AmxBlocks::pack_b(const Part& b) {
  cols_ = b.cols;
  b_lifted_ = !pack_pairs<BFloat16Pairs>(b, false, b_);
  for (int col = 0; col < cols_; col += kMicroCols)
    std::fill_n(b_.at(pairs_, col), (steps() * kAmxSide - pairs_) * PackedB::kPitch, 0.f);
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

void AmxBlocks::multiply(int row, int rows, Accumulators acc, bool first,
                         PrefetchPlan& ahead) const {
  const float factor = a_lifted_ || b_lifted_ ? 1 / kLift : 1;
  for (int col = 0; col < cols_; col += kAmxBlock) {
    const AmxOperands operands{a_.at(row, 0), PackedA::kPitch, 1,        0,
                               b_.at(0, col), PackedB::kPitch, kAmxSide, steps()};
    const int cols = min(kAmxBlock, cols_ - col);
    if (!adds_outside_) {
      multiply_on_amx(operands, rows, cols, {acc.at(0, col), acc.pitch}, !first, ahead);
      continue;
    }
    alignas(kCacheLine) float values[kAmxBlock * kAmxBlock];
    const Accumulators more{values, kAmxBlock};
    multiply_on_amx(operands, rows, cols, more, false, ahead);
    for (int i = 0; i < rows; ++i)
      for (int j = 0; j < cols; j += kLanes) {
        float* const sum = acc.at(i, col + j);
        store(sum, (first ? Vec{} : load(sum)) + load(more.at(i, j)) * factor);
      }
  }
}

}  // namespace onednn_ops::cpu::blocked
