// What the quantized GEMV's kernels are given: a batch of b's columns, with its scales as floats.
#pragma once
#include "cpu/dequantize/dequantizers.hpp"
#include "cpu/gemm/gemv.hpp"
#include "cpu/simd/lanes.hpp"

namespace onednn_ops::cpu::gemv_quantized {

using gemv::PackedA;

// float32 holds a sum of 256 products of 8-bit integers exactly, and no lane gets more.
inline constexpr int kBlockK = min(gemv::kBlockK, 256 * kLanes);
// Columns far apart make long streams, which the hardware prefetches best.
inline constexpr int kStreams = 4;
// The rows for which a weight is dequantized once. Their accumulators fill the registers.
inline constexpr int kRowsAtOnce = kLanes == 16 ? 8 : kLanes == 8 ? 6 : 4;

// The zero points or the scales of a batch, as floats.
struct BatchValues {
  static constexpr int kMax = 768, kApart = kMax + kLanes;
  // The columns that are left over from the streams are one batch, even in the shortest blocks.
  static_assert(kMax >= (kStreams - 1) * kBlockK / (kStep / 2));
  alignas(kCacheLine) float streams[kStreams * kApart];
  int pitch, shift;

  // The most columns for which there is room.
  static int room(const Blocks& blocks, int k_size) {
    return kMax / ceil_div<int64_t>(k_size, block_width(blocks));
  }

  void fill(int stream, const Blocks& blocks, const Part& columns, float absent) {
    float* const to = streams + stream * kApart;
    const bool shared = block_height(blocks) != 1;
    float few[kApart];
    const BlockValues values(blocks, columns, absent, shared ? few : to);
    pitch = values.pitch();
    shift = __builtin_ctzll(min<int64_t>(block_width(blocks), kBlockK));
    if (!blocks.values.data) return void(*to = absent);
    if (shared) {
      for (int i = 0; i < columns.rows; ++i)
        for (int j = 0; j < pitch; j += kLanes)
          store(to + i * pitch + j, load(values.of_row(i) + j));
      return;
    }

    // The next batch's values, which are a stream of their own.
    const int bytes = bits_of(blocks.values.type) / 8;
    const char* const next =
        static_cast<const char*>(blocks.values.data) +
        offset_of(blocks, columns.group, columns.row + columns.rows, columns.col) * bytes;
    for (int at = 0; at < columns.rows * pitch * bytes; at += kCacheLine)
      __builtin_prefetch(next + at, 0, 2);
  }
};

// The scales and zero points of one column of each stream.
struct ColumnValues {
  const float* first;
  int shift;
  Words block_of_lane;

  ONEDNN_OPS_INLINE ColumnValues(const BatchValues& values, int stream, int col, int step)
      : first(values.streams + stream * BatchValues::kApart + col * values.pitch),
        shift(values.shift),
        block_of_lane(each_lane<Words>([](uint32_t i) { return i; }) * (step / kLanes) >> shift) {}

  ONEDNN_OPS_INLINE const float* at(int stream, int64_t k) const {
    const float* values = first + (k >> shift);
    // Otherwise the compiler spends a register and an addition on each stream.
    asm("" : "+r"(values));
    return values + stream * BatchValues::kApart;
  }
  ONEDNN_OPS_INLINE auto of_each_element(int stream) const {
    return [this, stream](int64_t k) ONEDNN_OPS_INLINE_LAMBDA { return *at(stream, k); };
  }
  ONEDNN_OPS_INLINE Vec of_each_lane(int stream, int64_t k) const {
    return look_up_few(at(stream, k), block_of_lane);
  }
};

// A batch's zero points or scales where they are stored, one for each kStep elements of a column.
struct StoredValues {
  const uint8_t* bytes;
  int64_t column_bytes, stream_bytes;

  static bool suit(const Blocks& blocks, int32_t type) {
    return blocks.values.type == type && block_width(blocks) == kStep &&
           block_height(blocks) == 1 && blocks.values.col_stride == 1;
  }

  static StoredValues of(const Blocks& blocks, const Part& columns, int apart) {
    if (!blocks.values.data) return {};
    const int size = bits_of(blocks.values.type) / 8;
    const int64_t first = offset_of(blocks, columns.group, columns.row, columns.col);
    const int64_t column_bytes = blocks.values.row_stride * size;
    return {static_cast<const uint8_t*>(blocks.values.data) + first * size, column_bytes,
            apart * column_bytes};
  }
};

// Some neighbouring columns from each stream.
struct Batch {
  BatchValues points, scales;
  StoredValues stored_points, stored_scales;  // in place of those, for a kernel that says so
  const uint8_t* bytes;
  int64_t column_bytes, stream_bytes, bytes_ahead;
  int cols, k_size;
  bool gemm_int32;
};

// The packed rows of a, and what multiplies each number of them. Such a function accumulates a
// batch, whose streams' accumulators are `apart` from each other. It returns false if it met a
// value that only the general path gets right.
struct Kernels {
  bool (*of_height[kRowsAtOnce])(const float* a, const Batch& batch, Accumulators acc, int apart);
  int tallest;
  PackedA a;
  bool reads_stored = false;
};

}  // namespace onednn_ops::cpu::gemv_quantized
