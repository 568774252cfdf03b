// The AMX path of blocked.hpp, for tiles from 8 rows whose values bfloat16 holds: it packs a block
// of a and one of b, and multiplies them.
#pragma once
#include "cpu/gemm/amx_microkernel.hpp"
#include "cpu/gemm/blocked.hpp"

namespace onednn_ops::cpu::blocked {

class AmxBlocks {
 public:
  explicit AmxBlocks(Scratch& scratch) : a_{scratch.a}, b_{scratch.b} {}

  // These return false if bfloat16 products would not be exact. Pack a before b.
  bool pack_a(const Part& a);
  bool pack_b(const Part& b);

  int steps() const { return ceil_div(pairs_, kAmxSide); }
  // For up to kAmxBlock rows from `row` on.
  void multiply(int row, int rows, Accumulators acc, bool first, PrefetchPlan& ahead) const;

 private:
  template <class Body>
  void each_vector_of_a(Body body) const;
  template <class Body>
  void each_vector_of_b(Body body) const;

  const Amx::Claim claim_;
  const PackedA a_;
  const PackedB b_;
  int rows_ = 0, cols_ = 0, pairs_ = 0;
  bool a_lifted_ = false, b_lifted_ = false;
  // Once a block has been scaled up, accumulators may be subnormal, which AMX would flush to zero.
  bool adds_outside_ = false;
};

}  // namespace onednn_ops::cpu::blocked
