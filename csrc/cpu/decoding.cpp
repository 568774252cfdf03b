#include "cpu/decoding.hpp"

#include "cpu/decoders.hpp"

namespace onednn_ops::cpu::decoding {
namespace {

using streaming::PackedA;

// float32 holds a sum of 256 products of 8-bit integers exactly, and no lane gets more.
constexpr int kDepth = lesser(streaming::kDepth, 256 * kLanes);
// Columns far apart make long streams, which the hardware prefetches best. The scales are widened
// for a batch of each stream's columns at once.
constexpr int kStreams = 4, kBatch = 8;
constexpr int kRowsAtOnce = 4, kBytesAhead = 1024;

struct Column {
  const uint8_t* bytes;
  const float *points, *scales;
};

// What all columns share.
struct Pass {
  int depth, point_shift, scale_shift;
  int64_t bytes_ahead;
  bool integers;
};

ONEDNN_OPS_INLINE auto values_along(const float* values, int shift) {
  return [=](int64_t k) ONEDNN_OPS_INLINE_LAMBDA { return values[k >> shift]; };
}

// Gives each of `Rows` x `Cols` dot products as a vector, whose lanes are still to be added.
template <class Decoder, int Rows, int Cols>
ONEDNN_OPS_INLINE void dot_products(const float* a, const Column* columns, const Pass& pass,
                                    Vec (&sums)[Rows][kStreams], int first) {
  Vec acc[Rows][Cols];
#pragma GCC unroll 16
  for (int i = 0; i < Rows * Cols; ++i) acc[i / Cols][i % Cols] = Vec{};
#pragma GCC unroll 1
  for (int64_t k = 0; k < pass.depth; k += kStep) {
#pragma GCC unroll 4
    for (int j = 0; j < Cols; ++j) {
      const Column& column = columns[first + j];
      __builtin_prefetch(column.bytes + pass.bytes_ahead + (k >> (Decoder::kBits == 4)));
      const float* x = a + k;
      // With few registers, reading a again is better than the copies that the compiler would
      // spill.
      if (kRegisters < 32) asm volatile("" : "+r"(x));
      decode_step<Decoder>(column.bytes, k, values_along(column.points, pass.point_shift),
                           values_along(column.scales, pass.scale_shift),
                           [&](int at, Vec weights) ONEDNN_OPS_INLINE_LAMBDA {
#pragma GCC unroll 4
                             for (int i = 0; i < Rows; ++i)
                               acc[i][j] += load(x + i * PackedA::kPitch + at) * weights;
                           });
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < Rows * Cols; ++i)
    sums[i / Cols][first + i % Cols] = acc[i / Cols][i % Cols] * Decoder::kUnit;
}

// Adds to the sums of `count` columns of each stream. The streams' sums are `apart` from each
// other.
template <class Decoder, int Rows>
void add_batch(const float* a, const Column (*columns)[kStreams], int count, const Pass pass,
               Sums sums, int apart) {
  constexpr int kCols = Rows * kStreams <= kRegisters / 2 ? kStreams : kStreams / 2;
  for (int col = 0; col < count; ++col) {
    Vec lanes[Rows][kStreams];
#pragma GCC unroll 1
    for (int first = 0; first < kStreams; first += kCols)
      dot_products<Decoder, Rows, kCols>(a, columns[col], pass, lanes, first);

    const auto add = [&](auto type, Vec(&row)[kStreams], float* to) ONEDNN_OPS_INLINE_LAMBDA {
      using T = decltype(type);
      T totals[kStreams] = {};
      add_lane_sums(row, totals);
#pragma GCC unroll 4
      for (int j = 0; j < kStreams; ++j) reinterpret_cast<T*>(to)[j * apart] += totals[j];
    };
#pragma GCC unroll 4
    for (int i = 0; i < Rows; ++i) {
      if (!pass.integers) {
        add(float{}, lanes[i], sums.at(i, col));
        continue;
      }
#pragma GCC unroll 4
      for (Vec& vector : lanes[i]) vector = Vec(to_integers(vector));
      add(uint32_t{}, lanes[i], sums.at(i, col));
    }
  }
}

// One for each number of rows.
using Kernels = decltype (&add_batch<UInt4Decoder, 1>)[kRowsAtOnce];

// The next batch's scales, which are a stream of their own.
void prefetch_after(const Blocks& blocks, const Part& batch) {
  if (block_height(blocks) != 1) return;
  const Matrix& values = blocks.values;
  const int bytes = bits_of(values.type) / 8;
  const char* const next = static_cast<const char*>(values.data) +
                           offset_of(blocks, batch.group, batch.row + kBatch, batch.col) * bytes;
  const int64_t length = lesser<int64_t>(kBatch * values.row_stride * bytes, kBytesAhead);
  for (int at = 0; at < length; at += kCacheLine) __builtin_prefetch(next + at);
}

// The rows of `b` are the product's columns.
void add_columns(const Kernels& kernels, PackedA a, int rows, const Part& b, bool integers,
                 Sums sums) {
  const Scaling& scaling = b.scaling;
  const int bits = bits_of(b.matrix.type), apart = ceil_div(b.rows, kStreams);
  const int64_t stride = b.matrix.row_stride * bits / 8;
  const Pass pass{b.cols, __builtin_ctzll(block_width(scaling.zero_point)),
                  __builtin_ctzll(block_width(scaling.scale)),
                  ceil_div(kBytesAhead, b.cols * bits / 8) * stride, integers};
  alignas(kCacheLine) float point_buffers[kStreams][kBatch * kDepth / kStep];
  alignas(kCacheLine) float scale_buffers[kStreams][kBatch * kDepth / (kStep / 2)];

  for (int col = 0; col < apart; col += kBatch) {
    const int count = lesser(kBatch, apart - col);
    Column columns[kBatch][kStreams];
    for (int j = 0; j < kStreams; ++j) {
      // Past the last column it is read again, for sums that are never stored.
      const Part batch = b.piece(lesser(col + j * apart, b.rows - 1), 0, count, b.cols);
      prefetch_after(scaling.zero_point, batch);
      prefetch_after(scaling.scale, batch);
      const BlockValues points(scaling.zero_point, batch, 0, point_buffers[j]);
      const BlockValues scales(scaling.scale, batch, 1, scale_buffers[j]);
      const uint8_t* const first = batch.bytes(0);
      for (int i = 0; i < count; ++i) {
        const int there = lesser(i, batch.rows - 1);
        columns[i][j] = {first + there * stride, points.of_row(there), scales.of_row(there)};
      }
    }
    for (int row = 0, left = ceil_div(rows, kRowsAtOnce); left > 0; --left) {
      const int height = (rows - row) / left;
      kernels[height - 1](a.at(row, 0), columns, count, pass, {sums.at(row, col), sums.pitch},
                          apart);
      row += height;
    }
  }
}

template <class Decoder>
struct AsDecoded {
  static constexpr int of(int lane) { return Decoder::element_in(lane); }
};

}  // namespace

bool suits(const Product& p, const CpuTile& tile) {
  if (!p.low_precision || tile.rows > kMostRows || tile.k != 0 || tile.depth % kStep) return false;
  const Part columns = Part::of_b(p, tile, 0, kStep).transposed();
  return has_decoder(columns) && decoder_scales(columns);
}

void multiply(const Product& p, const CpuTile& tile, streaming::Scratch& scratch,
              float* sums_data) {
  const PackedA a{scratch.a};
  const Sums sums = Sums::zeroed(sums_data, tile);
  for (int64_t k = 0; k < tile.depth; k += kDepth) {
    const int depth = lesser<int64_t>(kDepth, tile.depth - k);
    const Part b = Part::of_b(p, tile, k, depth).transposed();
    pack_values(Part::of_a(p, tile, k, depth), a);
    with_decoder(b, [&](auto* decoder) {
      using Decoder = std::remove_pointer_t<decltype(decoder)>;
      if constexpr (Decoder::element_in(1) != 1)
        for (int row = 0; row < tile.rows; ++row)
          for (int at = 0; at < depth; at += kLanes)
            store(a.at(row, at), permute<AsDecoded<Decoder>>(load(a.at(row, at))));
      static constexpr Kernels kKernels = {add_batch<Decoder, 1>, add_batch<Decoder, 2>,
                                           add_batch<Decoder, 3>, add_batch<Decoder, 4>};
      add_columns(kKernels, a, tile.rows, b, p.arithmetic == kInt32, sums);
    });
  }
  finish(p, tile, 0, 0, tile.rows, tile.cols, sums);
}

}  // namespace onednn_ops::cpu::decoding
