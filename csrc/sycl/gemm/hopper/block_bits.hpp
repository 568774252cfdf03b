// Loads scales and zero points well before they are needed.
#pragma once
#include "common/numbers.hpp"
#include "sycl/gemm/hopper/ptx.hpp"

namespace onednn_ops::gpu::hopper {

// N scales or zero points of any type, which are loaded some time before they are widened.
// The plan lets through only blocks whose sizes are powers of two, and 32-bit offsets.
template <int N>
struct BlockBits {
  const Blocks& blocks;
  uint32_t bits[N] = {};

  ONEDNN_OPS_INLINE uint32_t start_of(int group, int col) const {
    const Matrix& values = blocks.values;
    return group * uint32_t(values.group_stride) +
           (col >> shift_of(blocks.cols)) * uint32_t(values.col_stride);
  }

  // `place(i, start, k)` says where value i is.
  template <class Place>
  ONEDNN_OPS_INLINE void load(Place place) {
    const Matrix& values = blocks.values;
    if (!values.data) return;
    const int shift = shift_of(blocks.rows), size = bits_of(values.type);
    const auto load_as = [&](auto type) ONEDNN_OPS_INLINE_LAMBDA {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        uint32_t start, k;
        place(i, start, k);
        bits[i] = ptx::load_ahead(static_cast<const decltype(type)*>(values.data) +
                                  (start + (k >> shift) * uint32_t(values.row_stride)));
      }
    };
    size == 8 ? load_as(uint8_t{}) : size == 16 ? load_as(uint16_t{}) : load_as(uint32_t{});
  }

  ONEDNN_OPS_INLINE void widen_to(float (&values)[N], float absent) const {
    const auto each = [&](auto convert) ONEDNN_OPS_INLINE_LAMBDA {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = convert(bits[i]);
    };
    // The formats' own types come before the jump table of all the others.
    const int32_t type = blocks.values.type;
    // Absent bits are zero. Every branch must read them, or ptxas makes the next load wait for all
    // outstanding ones.
    if (!blocks.values.data)
      each([&](uint32_t zero) { return bit_cast<float>(bit_cast<uint32_t>(absent) | zero); });
    else if (type == kBFloat16)
      each([](uint32_t code) { return widen(BFloat16{uint16_t(code)}); });
    else if (type == kE8M0)
      each([](uint32_t code) { return widen(E8M0{uint8_t(code)}); });
    else if (type == kUInt8)
      each([](uint32_t code) { return widen(int32_t(code)); });
    else if (type == kFloat8E4M3)
      each([](uint32_t code) { return widen(Float16{uint16_t(ptx::e4m3_to_halves(code))}); });
    else
      widen_bits(type, bits, values);
  }

 private:
  ONEDNN_OPS_INLINE static int shift_of(int64_t size) {
    return __builtin_ctz(uint32_t(size) | 1u << 31);
  }
};

}  // namespace onednn_ops::gpu::hopper
