// The matrix unit's side of `blocked`: it packs a block of a and one of b, and multiplies them.
#pragma once
#include "cpu/blocked.hpp"
#include "cpu/unit_kernel.hpp"

namespace onednn_ops::cpu::blocked {

class UnitBlocks {
 public:
  explicit UnitBlocks(Scratch& scratch) : a_{scratch.a}, b_{scratch.b} {}

  // Each is false if the products would not be exact. b's block follows a's.
  bool pack_a(const Part& a);
  bool pack_b(const Part& b);

  int steps() const { return ceil_div(pairs_, kUnitSide); }
  // For up to kUnitBlock rows from `row` on.
  void multiply(int row, int rows, Sums sums, bool first, Lookahead& ahead) const;

 private:
  template <class Body>
  void each_vector_of_a(Body body) const;
  template <class Body>
  void each_vector_of_b(Body body) const;

  const MatrixUnit::Claim claim_;
  const PackedA a_;
  const PackedB b_;
  int rows_ = 0, cols_ = 0, pairs_ = 0;
  bool a_lifted_ = false, b_lifted_ = false;
  // From a lifted block on, sums may be subnormal, and the unit would take those for zero.
  bool adds_outside_ = false;
};

}  // namespace onednn_ops::cpu::blocked
