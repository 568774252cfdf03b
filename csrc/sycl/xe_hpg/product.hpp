// The product on Xe-HPG (Arc A-series), which has dpas for 8 lanes and no 2D block loads.
// Work-items read 16-byte runs of each operand and lay them out in local memory as whole fragments,
// which one block read then loads. The next step's runs are in flight during this step's dpas.
#pragma once
#include "sycl/local_memory.hpp"
#include "sycl/schedule.hpp"
#include "sycl/xmx/fragments.hpp"

namespace onednn_ops::gpu::xe_hpg {

using namespace xmx;

inline constexpr int kRun = 8;  // elements in 16 bytes

template <class Instructions>
struct Params {
  Product p;
  Instructions instructions;
};

// A step of one operand in local memory, as pairs along k. `Side` is the tile's rows or columns.
template <class S, int Side, bool IsA>
struct alignas(16) Stage {
  // A fragment is 8x8 pairs. The padding spreads neighbouring fragments over the banks.
  uint32_t fragments[Side / 8][S::kSlices][64 + 4];

  // From one side, and from one pair, to the next within a fragment.
  static constexpr int kSideStep = IsA ? 8 : 1, kPairStep = IsA ? 1 : 8;
  ONEDNN_OPS_INLINE uint32_t* at(unsigned side, unsigned pair) {
    return &fragments[side / 8][pair / 8][side % 8 * kSideStep + pair % 8 * kPairStep];
  }
};

// One work-item's share of filling a stage. A unit is two runs, which make 8 pairs: 16 of k in one
// line where k is dense, and otherwise 8 sides at two values of k.
template <class S, int Side, bool DenseK>
class Stager {
 public:
  ONEDNN_OPS_INLINE Stager(const Matrix& matrix, int64_t origin, int64_t side_stride,
                           int64_t k_stride, int sides, unsigned id)
      : id_(id), k_stride_(DenseK ? 1 : k_stride) {
    ONEDNN_OPS_EACH_FRAGMENT
    for (int i = 0; i < kEach; ++i) {
      // Past the edge, the last side is read again, for sums that are never stored.
      const int64_t side = lesser(side_of(i), sides - (DenseK ? 1 : kRun));
      from_[i] = static_cast<const uint16_t*>(matrix.data) + origin +
                 side * (DenseK ? side_stride : 1) + 2 * pair_of(i) * k_stride_;
    }
  }

  // Reads the step that starts at `k` and is `depth` deep. The rest is the next group's, or lies
  // outside the matrix, and becomes zero.
  ONEDNN_OPS_INLINE void read_short(int k, int depth) {
    ONEDNN_OPS_EACH_FRAGMENT
    for (int i = 0; i < 2 * kEach; ++i) {
      runs_[i / 2][i % 2] = 0;
      if (2 * pair_of(i / 2) + i % 2 * kApart < depth) read(i / 2, i % 2, k);
    }
  }

  ONEDNN_OPS_INLINE void read_next() {
    ONEDNN_OPS_EACH_FRAGMENT
    for (int i = 0; i < kEach; ++i) {
      read(i, 0, 0);
      read(i, 1, 0);
      from_[i] += S::kStep * k_stride_;
    }
  }

  template <class Stage>
  ONEDNN_OPS_INLINE void write(Stage& stage) const {
    constexpr int kStride = DenseK ? Stage::kPairStep : Stage::kSideStep;
    ONEDNN_OPS_EACH_FRAGMENT
    for (int i = 0; i < kEach; ++i) {
      Words halves[2] = {runs_[i][0], runs_[i][1]};
      if constexpr (!DenseK) {
        const Halves even = bit_cast<Halves>(runs_[i][0]), odd = bit_cast<Halves>(runs_[i][1]);
        halves[0] = bit_cast<Words>(__builtin_shufflevector(even, odd, 0, 8, 1, 9, 2, 10, 3, 11));
        halves[1] = bit_cast<Words>(__builtin_shufflevector(even, odd, 4, 12, 5, 13, 6, 14, 7, 15));
      }
      uint32_t* to = stage.at(side_of(i), pair_of(i));
      if constexpr (kStride == 1) {
        reinterpret_cast<Words*>(to)[0] = halves[0];
        reinterpret_cast<Words*>(to)[1] = halves[1];
      } else {
        ONEDNN_OPS_EACH_FRAGMENT
        for (int word = 0; word < 8; ++word) to[word * kStride] = halves[word / 4][word % 4];
      }
    }
  }

 private:
  using Words = uint32_t __attribute__((ext_vector_type(4), may_alias));
  using Global = __attribute__((opencl_global)) Words;
  static constexpr unsigned kUnits = Side * S::kSlices;
  static constexpr int kEach = ceil_div(kUnits, S::kWorkItems);

  static constexpr int kApart = DenseK ? kRun : 1;  // in k, between a unit's runs

  ONEDNN_OPS_INLINE void read(int i, int half, int k) {
    const uint16_t* from = from_[i] + (k + half * kApart) * k_stride_;
    runs_[i][half] = *reinterpret_cast<const Global*>(reinterpret_cast<std::uintptr_t>(from));
  }

  // Where there are fewer units than work-items, several write the same values.
  ONEDNN_OPS_INLINE unsigned unit(int i) const { return (id_ + i * S::kWorkItems) % kUnits; }
  ONEDNN_OPS_INLINE int side_of(int i) const {
    return DenseK ? unit(i) / S::kSlices : unit(i) % (Side / kRun) * kRun;
  }
  ONEDNN_OPS_INLINE int pair_of(int i) const {
    return DenseK ? unit(i) % S::kSlices * 8 : unit(i) / (Side / kRun);
  }

  const unsigned id_;
  const int64_t k_stride_;
  const uint16_t* from_[kEach];
  Words runs_[kEach][2];
};

template <class Instructions, class S, int32_t Type, bool ADenseK, bool BDenseK>
struct ProductKernel {
  static_assert(S::kLanes == 8);
  using AllSums = Sums[S::kRowFragments][S::kColFragments];
  struct Stages {
    Stage<S, S::kRows, true> a;
    Stage<S, S::kCols, false> b;
  };
  static_assert(2 * sizeof(Stages) <= 64 * 1024);

  Params<Instructions> params;

  auto get(sycl::ext::oneapi::experimental::properties_tag) const {
    return Instructions::template properties<S>();
  }

  void operator()(sycl::nd_item<1> item) const {
    const Product& p = params.p;
    auto& stages = local_memory<Stages[2]>(item);
    const sycl::sub_group lanes = item.get_sub_group();
    const int row = S::first_row(lanes.get_group_linear_id());
    const int col = S::first_col(lanes.get_group_linear_id());

    for_each_tile(p, S::kTiling, item, [&](const Tile<int32_t>& tile) ONEDNN_OPS_INLINE_LAMBDA {
      Stager<S, S::kRows, ADenseK> a(p.a, offset_of(p.a, tile.group, tile.row, tile.k),
                                     p.a.row_stride, p.a.col_stride, tile.rows,
                                     item.get_local_id(0));
      Stager<S, S::kCols, BDenseK> b(p.b, offset_of(p.b, tile.group, tile.k, tile.col),
                                     p.b.col_stride, p.b.row_stride, tile.cols,
                                     item.get_local_id(0));
      const bool inside = row < tile.rows && col < tile.cols;
      AllSums sums = {};
      const auto stage = [&](Stages& to) ONEDNN_OPS_INLINE_LAMBDA {
        a.write(to.a);
        b.write(to.b);
        sycl::group_barrier(item.get_group());
      };
      if (tile.depth > 0) {
        // The last step, which may be short, is taken first. So the loop needs no masks.
        const int whole = (tile.depth - 1) / S::kStep, last_k = whole * S::kStep;
        a.read_short(last_k, tile.depth - last_k);
        b.read_short(last_k, tile.depth - last_k);
        stage(stages[0]);
#pragma nounroll
        for (int turn = 0; turn <= whole; ++turn) {
          if (turn < whole) a.read_next(), b.read_next();
          if (inside) step(stages[turn & 1], row, col, sums);
          stage(stages[~turn & 1]);
        }
      }

      if (inside) finish_fragments<S>(p, tile, row, col + lanes.get_local_linear_id(), sums);
    });
  }

  ONEDNN_OPS_INLINE void step(Stages& stages, int row, int col, AllSums& sums) const {
    const Instructions& instructions = params.instructions;
    ONEDNN_OPS_EACH_FRAGMENT
    for (int slice = 0; slice < S::kSlices; ++slice) {
      Pairs from_a[S::kRowFragments];
      ONEDNN_OPS_EACH_FRAGMENT
      for (int i = 0; i < S::kRowFragments; ++i)
        from_a[i] = instructions.load_local(stages.a.fragments[row / 8 + i][slice]);
      ONEDNN_OPS_EACH_FRAGMENT
      for (int j = 0; j < S::kColFragments; ++j) {
        const Pairs from_b = instructions.load_local(stages.b.fragments[col / 8 + j][slice]);
        ONEDNN_OPS_EACH_FRAGMENT
        for (int i = 0; i < S::kRowFragments; ++i)
          sums[i][j] = instructions.template multiply_add<Type>(from_a[i], from_b, sums[i][j]);
      }
    }
  }
};

}  // namespace onednn_ops::gpu::xe_hpg
