// How the engines for matrix hardware (hopper, xe, xe_hpg) see a GEMM's 16-bit operands.
#pragma once
#include <limits>
#include <type_traits>

#include "common/epilogue.hpp"

namespace onednn_ops::gpu {

// A matrix as lines of dense elements: its rows if they are dense, or else its columns.
struct Lines {
  void* data;
  int64_t length, count, pitch_bytes, group_bytes;
  // Where the groups divide a line, they start at any address, which no wide load can.
  bool loadable;

  static Lines of(const Matrix& m, int64_t rows, int64_t cols, bool ragged_rows, bool ragged_cols) {
    const int bytes = float_bytes(m.type);
    if (m.col_stride == 1)
      return {m.data, cols, rows, m.row_stride * bytes, m.group_stride * bytes, !ragged_cols};
    const bool dense = m.row_stride == 1;
    return {
        m.data, rows, cols, m.col_stride * bytes, m.group_stride * bytes, dense && !ragged_rows};
  }

  // Each group's matrix starts at a multiple of `start` bytes, and its lines are a multiple of
  // `pitch` apart.
  bool aligned(int start, int pitch) const {
    return loadable && reinterpret_cast<std::uintptr_t>(data) % start == 0 &&
           group_bytes % start == 0 && pitch_bytes > 0 && pitch_bytes % pitch == 0;
  }
};

inline Lines a_lines(const Gemm& p) {
  return Lines::of(p.a, p.m, p.k, p.ragged == kRaggedRows, p.ragged == kRaggedK);
}
inline Lines b_lines(const Gemm& p) {
  // A gate's second half starts within a line, as a ragged group would.
  const bool odd_half = p.gate.layout == kGateHalves && tiled_cols(p) % 8 != 0;
  return Lines::of(p.b, p.k, p.n, p.ragged == kRaggedK, odd_half);
}
inline Lines out_lines(const Gemm& p) {
  return Lines::of(p.out, p.m, p.n, p.ragged == kRaggedRows, false);
}

inline bool a_is_dense_k(const Gemm& p) { return p.a.col_stride == 1; }
inline bool b_is_dense_k(const Gemm& p) { return p.b.col_stride != 1; }

// The accumulators are only rounded to the operands' type, so an engine can store them its own fast
// way.
inline bool is_only_rounded(const Gemm& p) { return !has_epilogue(p) && p.out.type == p.a.type; }

// Whether there is work, of sizes that 32-bit indices hold even with the smallest tiles.
inline bool fits_32_bits(const Gemm& p, Tiling<int32_t> smallest) {
  // Half the range, so that stepping past an end cannot overflow.
  constexpr int64_t kLimit = std::numeric_limits<int32_t>::max() / 2;
  const int64_t largest = max(max(p.m, p.n), max(p.k, p.groups.count));
  return p.k > 0 && p.groups.count > 0 && largest < kLimit && smallest.max_tiles(p) < kLimit;
}

inline bool suits_matrix_hardware(const Gemm& p, Tiling<int32_t> smallest) {
  return !p.low_precision && p.a.type == p.b.type && p.a.type != kFloat32 &&
         fits_32_bits(p, smallest);
}

// Calls `body(type, a is dense along k, b is dense along k)` with compile-time constants.
template <class Body>
auto with_operands(const Gemm& p, Body body) {
  const auto either = [](bool value, auto next) {
    return value ? next(std::true_type{}) : next(std::false_type{});
  };
  return either(p.a.type == kBFloat16, [&](auto is_bf16) {
    using Type = std::integral_constant<int32_t, decltype(is_bf16)::value ? kBFloat16 : kFloat16>;
    return either(a_is_dense_k(p), [&](auto a_dense_k) {
      return either(b_is_dense_k(p),
                    [&](auto b_dense_k) { return body(Type{}, a_dense_k, b_dense_k); });
    });
  });
}

}  // namespace onednn_ops::gpu
