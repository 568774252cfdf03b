// The low-precision GEMM of both XMX engines. In each step, work-items read a chunk of an operand
// (chunks.hpp), dequantize it in registers, and lay it out in local memory as fragments for dpas.
// So a weight is dequantized once for all of a tile's rows.
//
// A decode shape splits k between several parts, each with its own sub-groups. There each weight
// goes straight from the registers of the lane that dequantizes it to dpas.
//
// k is a multiple of kChunkLength. A chunk that is dense and aligned to 4 bytes is read whole.
// Where the arithmetic is in floats, other 8-bit and 4-bit operands are read an element at a time.
#pragma once
#include "sycl/gemm/common/schedule.hpp"
#include "sycl/gemm/common/staged_accumulators.hpp"
#include "sycl/gemm/xmx/chunks.hpp"
#include "sycl/gemm/xmx/epilogue.hpp"
#include "sycl/gemm/xmx/fused_epilogue.hpp"
#include "sycl/local_memory.hpp"

namespace onednn_ops::gpu::xmx {

struct LowPrecisionParams {
  Gemm p;
  bool wide_a, wide_b;  // chunks are dense and aligned
  bool only_rounds;  // as in dX: the sums are rounded to what dpas multiplies, and stored by strips
};

// `Type` is what dpas multiplies: kBFloat16, kFloat16 or kInt8.
template <class S, int32_t Type, bool BAlongK, class Io>
struct LowPrecisionKernel {
  static constexpr bool kIntegers = Type == kInt8, kInParts = S::kParts > 1;
  static constexpr int kLanes = S::kLanes, kPerWord = kIntegers ? 4 : 2;
  static constexpr int kChunkK = 16 * kPerWord, kStep = S::kParts * kChunkK;
  static constexpr int kPrefetches = 2;
  static_assert(S::kRows * S::kParts <= S::kWorkItems && S::kCols <= S::kWorkItems);
  static_assert(kInParts ? BAlongK && S::kRows == kFragmentRows && S::kSubCols == kLanes &&
                               S::kCols == kFormatCols
                         : S::kSubCols % kFormatCols == 0);

  using Fragment = std::conditional_t<kIntegers, IntegerAccumulators, Accumulators>;
  using AllAccumulators = Fragment[S::kRowFragments][S::kColFragments];
  using FragmentOfA = std::conditional_t<kLanes == 16, Halves, Pairs>;
  template <bool AlongK>
  using Reader =
      std::conditional_t<kIntegers, IntegerReader<AlongK, kStep>, FloatReader<Type, AlongK, kStep>>;
  using Piece = StagedAccumulators<kFragmentRows, kFormatCols>;
  typedef int EightWords __attribute__((ext_vector_type(8), may_alias, aligned(16)));

  // Across, lanes write to different fragments, which padding spreads over the banks.
  static constexpr int kWordsOfA = 8 * kFragmentRows, kWordsOfB = 8 * kLanes + (BAlongK ? 0 : 8);
  // One k-step in local memory: two dpas slices for each part of a split k.
  struct alignas(64) Stage {
    uint32_t a[S::kParts][2][S::kRows][8];
    uint32_t b[2][kInParts ? 1 : S::kCols / kLanes][kWordsOfB];
  };
  // The sum of (a - za)(b - zb) is that of ab, less zb * sum(a), less za * sum(b - zb).
  struct Side {
    uint32_t zero_point, sum;
  };
  struct Ending {
    Piece pieces[kInParts ? S::kParts : S::kSubGroups];
    Side rows[S::kParts][kIntegers ? S::kRows : 1], cols[S::kParts][kIntegers ? S::kCols : 1];
  };
  struct Memory {
    union {
      Stage stages[2];
      Ending ending;
    };
    Gemm p;
  };
  static_assert(sizeof(Memory) <= (kLanes == 16 ? 128 : 64) * 1024);

  // A work-item's share of a tile. The first ones read a, and the last ones b.
  struct Share {
    unsigned sub_group, lane, id, part;
    int row, col;  // of its sub-group's accumulators
    unsigned a_row, a_part, b_first, b_index;

    ONEDNN_OPS_INLINE Share(sycl::sub_group lanes, const Tile<int32_t>& tile)
        : sub_group(lanes.get_group_linear_id() + zero_of(tile)),
          lane(lanes.get_local_linear_id() + zero_of(tile)),
          id(sub_group * kLanes + lane),
          part(kInParts ? sub_group / S::kPartSubGroups : 0),
          row(S::first_row(sub_group % S::kPartSubGroups)),
          col(S::first_col(sub_group % S::kPartSubGroups)),
          a_row(id % S::kRows),
          a_part(kInParts ? id / S::kRows : 0),
          b_first(kInParts ? col : sub_group * kLanes - (S::kWorkItems - S::kCols)),
          b_index(b_first + lane) {}

    ONEDNN_OPS_INLINE bool has_a() const { return sub_group < S::kRows * S::kParts / kLanes; }
    ONEDNN_OPS_INLINE bool has_b() const { return b_first < S::kCols; }
  };

  LowPrecisionParams params;

  auto get(sycl::ext::oneapi::experimental::properties_tag) const { return isa::properties<S>(); }

  void operator()(sycl::nd_item<1> item) const {
    Memory& memory = local_memory<Memory>(item);
    // Passed by value, the problem would occupy registers for the whole kernel.
    if (item.get_local_id(0) == 0) memory.p = params.p;
    isa::barrier();
    for_each_tile(memory.p, S::kTiling, item,
                  [&](const Tile<int32_t>& tile) ONEDNN_OPS_INLINE_LAMBDA {
                    AllAccumulators acc = {};
                    uint32_t a_sum = 0, b_sum = 0;
                    multiply(item, memory, tile, acc, a_sum, b_sum);
                    isa::barrier();
                    if constexpr (!kIntegers && !kInParts)
                      if (params.only_rounds) return store(item, memory.p, tile, acc);
                    finish(item, memory, tile, acc, a_sum, b_sum);
                    isa::barrier();
                  });
  }

  ONEDNN_OPS_INLINE void multiply(sycl::nd_item<1> item, Memory& memory, const Tile<int32_t>& tile,
                                  AllAccumulators& acc, uint32_t& a_sum, uint32_t& b_sum) const {
    const Share own(item.get_sub_group(), tile);
    const Operand of_a = Operand::a_of(memory.p), of_b = Operand::b_of(memory.p);
    const bool sums_a = kIntegers && has_zero_point(of_b);
    const bool sums_b = kIntegers && has_zero_point(of_a);
    const bool inside = own.row < tile.rows && own.col < tile.cols;

    // What is not read, or is read twice past the edge, reaches only accumulators that are never
    // stored.
    constexpr unsigned kVectorsAcross = S::kCols / kVectorLength;
    const unsigned b_word = own.b_index / kVectorsAcross;
    const int b_col = BAlongK ? min<int>(own.b_index, tile.cols - 1)
                              : own.b_index % kVectorsAcross * kVectorLength;
    const int a_k = own.a_part * kChunkK;
    const int b_k = BAlongK ? own.part * kChunkK : b_word * kPerWord;
    const bool reads_a = own.has_a() && int(own.a_row) < tile.rows;
    const bool reads_b = own.has_b() && (BAlongK ? int(own.b_first) : b_col) < tile.cols;
    const int a_left = reads_a ? tile.k_size - a_k : 0, b_left = reads_b ? tile.k_size - b_k : 0;
    Reader<true> a(of_a, params.wide_a, tile.group, tile.row + own.a_row, a_k);
    Reader<BAlongK> b(of_b, params.wide_b, tile.group, tile.col + b_col, b_k);
    const auto prefetch = [&](int k, int steps) ONEDNN_OPS_INLINE_LAMBDA {
      if (!kInParts && k + steps * kStep < a_left) a.prefetch(steps);
      if (k + steps * kStep < b_left) b.prefetch(steps);
    };

#pragma nounroll
    for (int steps = 0; steps < kPrefetches; ++steps) prefetch(0, steps);
#pragma nounroll
    for (int k = 0, turn = 0; k < tile.k_size; k += kStep, turn ^= 1) {
      Stage& stage = memory.stages[turn];
      prefetch(k, kPrefetches);
      if (k < a_left) {
        Chunk chunk;
        a.read(k + a_k, tile.k_size, chunk);
        if (sums_a) a_sum += sum_of_bytes(chunk);
        ONEDNN_OPS_EACH_FRAGMENT
        for (int slice = 0; slice < 2; ++slice)
          *reinterpret_cast<EightWords*>(stage.a[own.a_part][slice][own.a_row]) = chunk[slice];
      }
      Chunk chunk;
      if constexpr (kInParts) {
        isa::barrier();
        if (k < b_left) {
          b.read(k + b_k, tile.k_size, chunk);
          if (sums_b) b_sum += sum_of_bytes(chunk);
          FragmentOfA from_a[2];
          load(stage.a[own.part][0][0], 0, kWordsOfA, from_a);
          ONEDNN_OPS_EACH_FRAGMENT
          for (int i = 0; i < 2; ++i)
            acc[0][0] = isa::multiply_add<Type>(from_a[i], chunk[i], acc[0][0]);
        }
      } else {
        if (reads_b) {
          b.read(k + b_k, tile.k_size, chunk);
          ONEDNN_OPS_EACH_FRAGMENT
          for (int i = 0; i < 2; ++i) {
            if constexpr (BAlongK) {
              isa::store_local(stage.b[i][own.b_first / kLanes], chunk[i]);
            } else {
              const unsigned col = b_col + 8 * i;
              uint32_t* const to = stage.b[b_word / 8][col / kLanes];
              *reinterpret_cast<EightWords*>(to + b_word % 8 * kLanes + col % kLanes) = chunk[i];
            }
          }
        }
        isa::barrier();
        if (sums_b && own.has_b()) {
          load(stage.b[0][own.b_first / kLanes], 0, sizeof(stage.b[0]) / 4, chunk);
          b_sum += sum_of_bytes(chunk);
        }
        if (inside) add_stage(memory.stages, turn, own, acc);
      }
      a.advance();
      b.advance();
    }
  }

  // The fragment at `local + ahead`, and the one that is `apart` further on.
  template <class T>
  ONEDNN_OPS_INLINE void load(const uint32_t* local, int ahead, int apart, T* two) const {
    if constexpr (kLanes == 8) {
      isa::load_local(local, ahead, apart, two[0], two[1]);
    } else {
      ONEDNN_OPS_EACH_FRAGMENT
      for (int i = 0; i < 2; ++i) two[i] = isa::load_fragment<T>(local + ahead + i * apart);
    }
  }

  ONEDNN_OPS_INLINE void add_stage(const Stage (&stages)[2], int turn, const Share& own,
                                   AllAccumulators& acc) const {
    const uint32_t* const a = stages[0].a[0][0][own.row];
    const uint32_t* const b = stages[0].b[0][unsigned(own.col) / kLanes];
    const int ahead = turn * (sizeof(Stage) / 4);
    ONEDNN_OPS_EACH_FRAGMENT
    for (int slice = 0; slice < 2; ++slice) {
      FragmentOfA from_a[S::kRowFragments];
      ONEDNN_OPS_EACH_FRAGMENT
      for (int i = 0; i < S::kRowFragments; i += 2)
        load(a, ahead + (slice * S::kRows / kFragmentRows + i) * kWordsOfA, kWordsOfA, from_a + i);
      ONEDNN_OPS_EACH_FRAGMENT
      for (int first = 0; first < S::kColFragments; first += 2) {
        Pairs from_b[2];
        load(b, ahead + (slice * S::kCols / kLanes + first) * kWordsOfB, kWordsOfB, from_b);
        ONEDNN_OPS_EACH_FRAGMENT
        for (int j = first; j < first + 2; ++j) ONEDNN_OPS_EACH_FRAGMENT
        for (int i = 0; i < S::kRowFragments; ++i)
          acc[i][j] = isa::multiply_add<Type>(from_a[i], from_b[j - first], acc[i][j]);
      }
    }
  }

  // Each strip has its own address, as Xe-HPC cannot add offsets.
  ONEDNN_OPS_INLINE static void store(sycl::nd_item<1> item, const Gemm& p,
                                      const Tile<int32_t>& tile, const AllAccumulators& acc) {
    const Share own(item.get_sub_group(), tile);
    if (own.row >= tile.rows || own.col >= tile.cols) return;
    constexpr int kWide = Io::kWidestStrip;
    ONEDNN_OPS_EACH_FRAGMENT
    for (int i = 0; i < S::kRowFragments; ++i) ONEDNN_OPS_EACH_FRAGMENT
    for (int j = 0; j < S::kColFragments; j += kWide) {
      const typename Io::template Strip<short, kWide> to(p.out, tile, p.n,
                                                         tile.row + own.row + kFragmentRows * i,
                                                         tile.col + own.col + kLanes * j);
      to.template store<0, 0>(rounded<Type, kWide>(&acc[i][j]));
    }
  }

  ONEDNN_OPS_INLINE static void finish(sycl::nd_item<1> item, Memory& memory,
                                       const Tile<int32_t>& tile, const AllAccumulators& acc,
                                       uint32_t a_sum, uint32_t b_sum) {
    const Gemm& p = memory.p;
    Ending& ending = memory.ending;
    const Share own(item.get_sub_group(), tile);
    // The accumulators wait in private memory, as in finish_fragments.
    constexpr int kAcross = S::kColFragments, kCount = S::kRowFragments * kAcross;
    Fragment parked[kCount];
    Fragment* const waiting = parked + (kInParts ? 0 : zero_of(tile));
    ONEDNN_OPS_EACH_FRAGMENT
    for (int i = 0; i < kCount; ++i) waiting[i] = acc[i / kAcross][i % kAcross];

    const Operand of_a = Operand::a_of(p), of_b = Operand::b_of(p);
    const bool corrects = kIntegers && (has_zero_point(of_a) || has_zero_point(of_b));
    if constexpr (kIntegers) {
      if (corrects && own.has_a() && int(own.a_row) < tile.rows)
        ending.rows[own.a_part][own.a_row] = {zero_point_of(of_a, tile.group, tile.row + own.a_row),
                                              a_sum};
      if (corrects && own.has_b() && int(own.b_index) < tile.cols) {
        const uint32_t point = zero_point_of(of_b, tile.group, tile.col + own.b_index);
        ending.cols[own.part][own.b_index] = {point, b_sum - (own.part ? 0 : tile.k_size * point)};
      }
      isa::barrier();
    }
    const auto lay_out = [&](Fragment fragment, int row, int col,
                             Piece& piece) ONEDNN_OPS_INLINE_LAMBDA {
      if constexpr (kIntegers) {
        if (corrects) {
          const Side b = ending.cols[own.part][col];
          ONEDNN_OPS_EACH_FRAGMENT
          for (int r = 0; r < kFragmentRows; ++r) {
            const Side a = ending.rows[own.part][row + r];
            fragment[r] -= b.zero_point * a.sum + a.zero_point * b.sum;
          }
        }
      }
      ONEDNN_OPS_EACH_FRAGMENT
      for (int r = 0; r < kFragmentRows; ++r)
        piece.at[r][unsigned(col) % kFormatCols] =
            kInParts ? bit_cast<float>(+fragment[r]) : as_sum(p, fragment[r]);
    };

    if constexpr (kInParts) {
      lay_out(waiting[0], 0, own.b_index, ending.pieces[own.part]);
      isa::barrier();
#pragma nounroll
      for (int index = own.id; index < tile.rows * kFormatCols; index += S::kWorkItems) {
        const unsigned row = unsigned(index) / kFormatCols, col = unsigned(index) % kFormatCols;
        std::conditional_t<kIntegers, uint32_t, float> total = 0;
        for (const Piece& piece : ending.pieces)
          total += bit_cast<decltype(total)>(piece.at[row][col]);
        ending.pieces[0].at[row][col] =
            as_sum(p, std::conditional_t<kIntegers, int32_t, float>(total));
      }
      ending.pieces[0].finish(p, tile, 0, 0, own.id, S::kWorkItems,
                              [&]() ONEDNN_OPS_INLINE_LAMBDA { isa::barrier(); });
    } else {
      // Each sub-group finishes its own accumulators, a piece at a time.
      Piece& piece = ending.pieces[own.sub_group];
#pragma nounroll
      for (unsigned first = 0; first < kCount; first += kFormatCols / kLanes) {
        const int row = own.row + first / kAcross * kFragmentRows;
        const int col = own.col + first % kAcross * kLanes;
        if (row >= tile.rows || col >= tile.cols) continue;
#pragma nounroll
        for (int i = 0; i < kFormatCols / kLanes; ++i)
          lay_out(waiting[first + i], row, col + i * kLanes + own.lane, piece);
        piece.finish(p, tile, row, col, own.lane, kLanes,
                     [&]() ONEDNN_OPS_INLINE_LAMBDA { sycl::group_barrier(item.get_sub_group()); });
      }
    }
  }
};

}  // namespace onednn_ops::gpu::xmx
