// Gives each lane of a step its block's scale and zero point, from where they are stored. This is
// for int4 and the MX formats as `quantize` makes them, whose many blocks would take up to a fifth
// of the time to widen.
#pragma once
#include <array>

#include "cpu/gemm/gemv_batch.hpp"
#include "cpu/simd/shuffles.hpp"

namespace onednn_ops::cpu::gemv_quantized {

inline bool can_read_stored(const Part& b) {
  const Scaling& scaling = b.scaling;
  if (b.matrix.type != kUInt4) return StoredValues::suit(scaling.scale, kE8M0);
  return StoredValues::suit(scaling.scale, kBFloat16) &&
         StoredValues::suit(scaling.zero_point, kUInt8);
}

// A larger zero point could overflow a lane's sum, and E8M0's NaN is read as an infinity.
inline bool was_read_right(const Part& b, const Batch& batch) {
  const bool has_points = b.matrix.type == kUInt4;
  const StoredValues& values = has_points ? batch.stored_points : batch.stored_scales;
  const int count = batch.k_size / kStep, runs = values.column_bytes == count ? 1 : batch.cols;
  const int length = count * (batch.cols / runs);
  uint8_t greatest = 0;
  for (int j = 0; j < kStreams; ++j)
    for (int run = 0; run < runs; ++run)
      for (int i = 0; i < length; ++i)
        greatest =
            max(greatest, values.bytes[j * values.stream_bytes + run * values.column_bytes + i]);
  return greatest < (has_points ? 32 : kE8M0Nan);
}

// Where a step is one block, a load from here takes no vector instruction.
inline const float* e8m0_table() {
  static const auto table = [] {
    std::array<float, 256> values;
    for (int i = 0; i < 256; ++i) values[i] = widen(E8M0{uint8_t(i)});
    return values;
  }();
  return table.data();
}

template <int Size>
ONEDNN_OPS_INLINE Bytes repeat(const uint8_t* from) {
  if constexpr (Size == 16) {
    return repeat_16_bytes(from);
  } else {
    using Short = std::conditional_t<Size == 2, uint16_t, uint8_t>;
    using Unit =
        std::conditional_t<Size == 8, uint64_t, std::conditional_t<Size == 4, uint32_t, Short>>;
    typedef Unit Copies __attribute__((vector_size(sizeof(Bytes))));
    Unit bytes = 0;
    std::memcpy(&bytes, from, Size);
    return Bytes(Copies{} + bytes);
  }
}

// For one column of `Streams` streams. A step has Layout::kStep elements, and a lane's begin at
// Layout::first_element(lane). `Integers` have bfloat16 scales and zero points; the others E8M0.
template <bool Integers, class Layout, int Streams = kStreams>
class StoredBlocks {
 public:
  static constexpr bool kIntegers = Integers, kStored = true;
  static constexpr uint32_t kPointInverse = 1;

  ONEDNN_OPS_INLINE StoredBlocks(const Batch& batch, int col, int first_stream = 0) {
    const int count = batch.k_size / kStep;
#pragma GCC unroll 4
    for (int j = 0; j < Streams; ++j) {
      if (Integers) points_[j] = start(batch.stored_points, first_stream + j, col, count);
      scales_[j] = start(batch.stored_scales, first_stream + j, col, count * (Integers ? 2 : 1));
    }
  }

  ONEDNN_OPS_INLINE Words point(int stream, int64_t k) const {
    return spread<1, 0x80808000>(points_[stream], k);
  }
  ONEDNN_OPS_INLINE Bytes point_in_every_byte(int stream, int64_t k) const {
    return Integers ? Bytes(spread<1, 0>(points_[stream], k)) : Bytes{};
  }
  ONEDNN_OPS_INLINE Vec scale(int stream, int64_t k) const {
    if constexpr (Integers) return Vec(spread<2, 0x01008080>(scales_[stream], k));
    if constexpr (Layout::kStep == kStep)
      return powers_[scales_[stream][uint64_t(k) / kStep]] - Vec{};
    const Words power = spread<1, 0x80808000>(scales_[stream], k) << 23;
    const Words least = Words{} + (1 << 22);
    return Vec(power > least ? power : least);
  }

 private:
  // A column's values. Those of a later one are prefetched.
  ONEDNN_OPS_INLINE static const uint8_t* start(const StoredValues& values, int stream, int col,
                                                int bytes) {
    constexpr int kColumnsAhead = 8;
    const uint8_t* const first =
        values.bytes + col * values.column_bytes + stream * values.stream_bytes;
    for (int at = 0; at < bytes; at += kCacheLine)
      __builtin_prefetch(first + kColumnsAhead * values.column_bytes + at);
    return first;
  }

  // A step's values of `Size` bytes, each in its block's lanes. A byte of `Pattern` says which of
  // the value's bytes goes there, or 0x80 for a zero.
  template <int Size, uint32_t Pattern>
  ONEDNN_OPS_INLINE static Words spread(const uint8_t* column, int64_t k) {
    const Bytes values = repeat<Size * Layout::kStep / kStep>(column + uint64_t(k) / kStep * Size);
    const auto index = [](uint32_t lane) {
      return Pattern + Layout::first_element(lane) / kStep * Size * 0x01010101u;
    };
    return Words(look_up_near(values, Bytes(each_lane<Words>(index))));
  }

  const float* const powers_ = Layout::kStep == kStep ? e8m0_table() : nullptr;
  const uint8_t *points_[Streams], *scales_[Streams];
};

}  // namespace onednn_ops::cpu::gemv_quantized
