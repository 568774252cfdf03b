#include "cpu/decoding.hpp"

#include "cpu/decoders.hpp"
#include "cpu/lane_decoders.hpp"

namespace onednn_ops::cpu::decoding {
namespace {

using streaming::PackedA;

// float32 holds a sum of 256 products of 8-bit integers exactly, and no lane gets more.
constexpr int kDepth = lesser(streaming::kDepth, 256 * kLanes);
// Columns far apart make long streams, which the hardware prefetches best.
constexpr int kStreams = 4;
// They are also fetched into L2 this far ahead, which lasts while a batch's scales are widened.
constexpr int kBytesAhead = 3072;

// Where columns are split before their products, this much of each at a time. The parts stay in L1.
constexpr int kSplitDepth = kLanes == 16 ? 512 : kDepth;

// The rows for which a weight is decoded once. Their sums fill the registers.
constexpr int kRowsAtOnce = kLanes == 16 ? 8 : kLanes == 8 ? 6 : 4;

// Many rows of a outgrow L1, so where there are registers for it, two columns share each load.
constexpr int columns_to_a_load(int rows) { return kLanes == 16 && rows > 2 ? 2 : 1; }

// The zero points or the scales of a batch, as floats.
struct BatchValues {
  static constexpr int kMost = 768, kApart = kMost + kLanes;
  // The columns that are left over from the streams are one batch, even in the shortest blocks.
  static_assert(kMost >= (kStreams - 1) * kDepth / (kStep / 2));
  alignas(kCacheLine) float streams[kStreams * kApart];
  int pitch, shift;

  // The most columns for which there is room.
  static int room(const Blocks& blocks, int depth) {
    return kMost / ceil_div<int64_t>(depth, block_width(blocks));
  }

  void fill(int stream, const Blocks& blocks, const Part& columns, float absent) {
    float* const to = streams + stream * kApart;
    const bool shared = block_height(blocks) != 1;
    float few[kApart];
    const BlockValues values(blocks, columns, absent, shared ? few : to);
    pitch = values.pitch();
    shift = __builtin_ctzll(lesser<int64_t>(block_width(blocks), kDepth));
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

// Those of one column of each stream.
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

// Some neighbouring columns from each stream.
struct Batch {
  BatchValues points, scales;
  const uint8_t* bytes;
  int64_t column_bytes, stream_bytes, bytes_ahead;
  int cols, depth;
  bool integers;
};

// Adds one step of `Cols` streams' products with each row. `x` is a's first row, from the step on.
// `together` gives Cols, and `has_step_sums` whether a step needs registers for sums of its own.
template <class Decoder>
struct FloatSteps {
  static constexpr int kBits = Decoder::kBits, kStep = cpu::kStep, kFloatsOfA = kStep;
  static constexpr int kHeight = kRowsAtOnce;
  static constexpr float kUnit = Decoder::kUnit;
  static constexpr int together(int rows) { return columns_to_a_load(rows); }
  static constexpr bool has_step_sums(int rows) { return rows == 1 && Decoder::kMultiplies; }
  static constexpr bool splits_first(int) { return false; }
  static constexpr bool met_nan() { return false; }

  template <int Cols, int Rows>
  ONEDNN_OPS_INLINE void add(const float* x, const uint8_t* bytes, int64_t apart, int stream,
                             int64_t k, const ColumnValues& points, const ColumnValues& scales,
                             Vec (*columns)[Rows]) const {
    Vec(&sums)[Rows] = columns[0];
    if constexpr (has_step_sums(Rows)) {
      // One row's sum takes the scale in fewer multiplications than its weights would.
      Vec unscaled = {};
      decode_step<Decoder>(
          bytes, k, points.of_each_element(stream), [](int64_t) { return 1.f; },
          [&](int at, Vec weights) ONEDNN_OPS_INLINE_LAMBDA {
            unscaled = at ? unscaled + load(x + at) * weights : load(x) * weights;
          });
      return void(sums[0] += unscaled * *scales.at(stream, k));
    }
    const auto decode = [&](int j, auto body) ONEDNN_OPS_INLINE_LAMBDA {
      decode_step<Decoder>(bytes + j * apart, k, points.of_each_element(stream + j),
                           scales.of_each_element(stream + j), body);
    };
    Vec second[kStep / kLanes];
    if constexpr (Cols == 2)
      decode(1,
             [&](int at, Vec weights) ONEDNN_OPS_INLINE_LAMBDA { second[at / kLanes] = weights; });
    decode(0, [&](int at, Vec weights) ONEDNN_OPS_INLINE_LAMBDA {
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) {
        const float* const from = x + i * PackedA::kPitch + at;
        const Vec values = Cols == 2 ? Vec(load_once(from)) : load(from);
        sums[i] += values * weights;
        if constexpr (Cols == 2) columns[1][i] += values * second[at / kLanes];
      }
    });
  }
};

template <class Decoder>
struct LaneSteps {
  static constexpr int kBits = Decoder::kBits, kStep = Decoder::kStep;
  static constexpr int kFloatsOfA = Decoder::kVecs * kLanes;
  // Pairs need a second set of sums, for the scale.
  static constexpr int kHeight = Decoder::kPairs ? kRowsAtOnce / 2 : kRowsAtOnce;
  static constexpr float kUnit = Decoder::kUnit;
  Decoder decoder;

  static constexpr int together(int rows) {
    // The processor does not look far enough ahead to overlap two columns' additions by itself.
    if (kLanes == 8 && rows <= 2) return 4 / rows;
    return Decoder::kPairs ? 1 : columns_to_a_load(rows);
  }
  // The scale goes on the sums or on float weights, whichever are fewer.
  static constexpr bool has_step_sums(int rows) {
    return Decoder::kScaled && (Decoder::kPairs || rows < Decoder::kVecs);
  }
  // Whether columns are split ahead of their products, so that many rows do not wait for a split.
  static constexpr bool splits_first(int rows) { return Decoder::kReloads && rows > 2; }
  ONEDNN_OPS_INLINE bool met_nan() const { return decoder.met_nan(); }

  template <int Cols>
  ONEDNN_OPS_INLINE void split(const uint8_t* bytes, int64_t apart, int stream, int64_t k,
                               const ColumnValues& points, Words (&parts)[Cols][2]) {
#pragma GCC unroll 4
    for (int j = 0; j < Cols; ++j)
      decoder.split(load_once(bytes + j * apart), Bytes(points.of_each_lane(stream + j, k)),
                    parts[j]);
  }

  template <int Cols, int Rows>
  ONEDNN_OPS_INLINE void add(const float* x, const uint8_t* bytes, int64_t apart, int stream,
                             int64_t k, const ColumnValues& points, const ColumnValues& scales,
                             Vec (*sums)[Rows]) {
    Words parts[Cols][2];
    split(bytes, apart, stream, k, points, parts);
    if constexpr (Decoder::kReloads) asm("" : "+m"(parts));
    add_parts<Cols>(x, parts, stream, k, scales, sums);
  }

  template <int Cols, int Rows>
  ONEDNN_OPS_INLINE void add_parts(const float* x, const Words (*parts)[2], int stream, int64_t k,
                                   const ColumnValues& scales, Vec (*sums)[Rows]) const {
    constexpr bool kStepSums = has_step_sums(Rows);
    const auto scale = [&](int j) ONEDNN_OPS_INLINE_LAMBDA {
      if (kStep > cpu::kStep) return scales.of_each_lane(stream + j, k);
      return *scales.at(stream + j, k) - Vec{};  // in every lane
    };
    Vec step_sums[Cols][Rows];
#pragma GCC unroll 8
    for (int v = 0; v < Decoder::kVecs; ++v) {
      Vec values[Rows];
#pragma GCC unroll 4
      for (int j = 0; j < Cols; ++j) {
        auto weights = decoder.weights(parts[j], v);
        if constexpr (Decoder::kScaled && !kStepSums) weights *= scale(j);
#pragma GCC unroll 8
        for (int i = 0; i < Rows; ++i) {
          const float* const from = x + i * PackedA::kPitch + v * kLanes;
          if (j == 0) values[i] = Cols > 1 ? Vec(load_once(from)) : load(from);
          Vec& sum = kStepSums ? step_sums[j][i] : sums[j][i];
          sum = kStepSums && v == 0 ? Decoder::multiply(values[i], weights)
                                    : Decoder::multiply_add(sum, values[i], weights);
          keep_in_order(sum);
        }
      }
    }
    if constexpr (kStepSums)
#pragma GCC unroll 16
      for (int i = 0; i < Cols * Rows; ++i)
        sums[i / Rows][i % Rows] += step_sums[i / Rows][i % Rows] * scale(i / Rows);
  }
};

// Gives the dot products of each row with a column of `Cols` streams, as vectors whose lanes are
// still to be added.
template <int Cols, class Steps, int Rows>
ONEDNN_OPS_INLINE void dot_products(Steps& steps, const float* a, const Batch& batch, int col,
                                    int first_stream, Vec (&sums)[Rows][kStreams]) {
  constexpr int kStepBytes = Steps::kStep * Steps::kBits / 8;
  const ColumnValues points(batch.points, first_stream, col, Steps::kStep);
  const ColumnValues scales(batch.scales, first_stream, col, Steps::kStep);
  const int64_t apart = batch.stream_bytes, ahead = batch.bytes_ahead, depth = batch.depth;
  const uint8_t* bytes = batch.bytes + col * batch.column_bytes + first_stream * apart;
  constexpr int kTogether = Steps::together(Rows);
  static_assert(Cols % kTogether == 0);
  Vec acc[Cols][Rows];
#pragma GCC unroll 16
  for (int i = 0; i < Rows * Cols; ++i) acc[i / Rows][i % Rows] = Vec{};

  constexpr int kSplitSteps = kSplitDepth / Steps::kStep;
  [[maybe_unused]] Words parts[kSplitSteps][Cols][2];

#pragma GCC unroll 1
  for (int64_t k = 0; k < depth; k += Steps::kStep, bytes += kStepBytes, a += Steps::kFloatsOfA) {
    if constexpr (Steps::splits_first(Rows))
      if (k % kSplitDepth == 0)
        for (int64_t step = 0; step < lesser<int64_t>(kSplitSteps, (depth - k) / Steps::kStep);
             ++step)
          steps.split(bytes + step * kStepBytes, apart, 0, k + step * Steps::kStep, points,
                      parts[step]);
    // Where a cache line lasts several steps, the streams take turns, unless the counting costs
    // more.
    constexpr int kTurns =
        kLanes == 8 && kStepBytes > 16 ? 1 : lesser(Cols, kCacheLine / kStepBytes);
#pragma GCC unroll 4
    for (int j = 0; j < Cols; j += kTurns)
      __builtin_prefetch(bytes + ahead + (j + uint64_t(k) / Steps::kStep % kTurns) * apart, 0, 2);
#pragma GCC unroll 4
    for (int j = 0; j < Cols; j += kTogether) {
      // Reading a again is better than the copies that the compiler would keep and spill.
      if (Rows * Steps::kFloatsOfA / kLanes > kRegisters / 4) asm volatile("" : "+r"(a));
      if constexpr (Steps::splits_first(Rows))
        steps.template add_parts<kTogether>(a, parts[uint64_t(k) / Steps::kStep % kSplitSteps] + j,
                                            j, k, scales, acc + j);
      else
        steps.template add<kTogether>(a, bytes + j * apart, apart, j, k, points, scales, acc + j);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < Rows * Cols; ++i)
    sums[i % Rows][first_stream + i / Rows] = acc[i / Rows][i % Rows] * Steps::kUnit;
}

// Adds to the sums of a batch. Those of its streams are `apart` from each other. False if
// they miss a NaN.
template <class Steps, int Rows>
bool add_batch(const float* a, const Batch& batch, Sums sums, int apart) {
  constexpr int kFewerCols = Rows > 4 && Steps::has_step_sums(Rows) ? 1 : 2;
  constexpr int kCols = Rows * kStreams <= kRegisters / 2 ? kStreams : kFewerCols;
  static const Steps tables{};
  Steps steps = tables;
  for (int col = 0; col < batch.cols; ++col) {
    Vec lanes[Rows][kStreams];
#pragma GCC unroll 1
    for (int first = 0; first < kStreams; first += kCols)
      dot_products<kCols>(steps, a, batch, col, first, lanes);

    const auto add = [&](auto type, Vec(&row)[kStreams], float* to) ONEDNN_OPS_INLINE_LAMBDA {
      using T = decltype(type);
      T totals[kStreams] = {};
      add_lane_sums(row, totals);
#pragma GCC unroll 4
      for (int j = 0; j < kStreams; ++j) reinterpret_cast<T*>(to)[j * apart] += totals[j];
    };
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      if (!batch.integers) {
        add(float{}, lanes[i], sums.at(i, col));
        continue;
      }
#pragma GCC unroll 4
      for (Vec& vector : lanes[i]) vector = Vec(to_integers(vector));
      add(uint32_t{}, lanes[i], sums.at(i, col));
    }
  }
  return !steps.met_nan();
}

// The packed rows of a, and what multiplies each number of them.
struct Kernels {
  decltype(&add_batch<FloatSteps<UInt4Decoder>, 1>) of_height[kRowsAtOnce];
  int tallest;
  PackedA a;

  template <class Steps>
  static Kernels of(PackedA a) {
    return of<Steps>(a, std::make_integer_sequence<int, Steps::kHeight>{});
  }
  template <class Steps, int... I>
  static Kernels of(PackedA a, std::integer_sequence<int, I...>) {
    return {{add_batch<Steps, I + 1>...}, Steps::kHeight, a};
  }
};

// The rows of `b` are the product's columns. Without `lanes`, or where they cannot take the zero
// points, `floats` do the work. False if the sums miss a NaN.
bool add_columns(const Kernels& floats, const Kernels* lanes, int rows, const Part& b,
                 bool integers, Sums sums) {
  const Scaling& scaling = b.scaling;
  const int bits = bits_of(b.matrix.type);
  Batch batch;
  batch.depth = b.cols, batch.integers = integers;
  batch.column_bytes = b.matrix.row_stride * bits / 8;
  batch.bytes_ahead = ceil_div(kBytesAhead, b.cols * bits / 8) * batch.column_bytes;

  bool right = true;
  const auto add = [&](int col, int cols, int apart, int sums_apart) {
    const auto fill = [&](BatchValues& values, const Blocks& blocks, float absent) {
      for (int j = 0; j < kStreams; ++j)
        values.fill(j, blocks, b.piece(col + j * apart, 0, cols, b.cols), absent);
    };
    batch.bytes = b.bytes(col), batch.cols = cols, batch.stream_bytes = apart * batch.column_bytes;
    fill(batch.scales, scaling.scale, 1);
    fill(batch.points, scaling.zero_point, 0);
    for (int j = 0; lanes && j < kStreams; ++j)
      if (!points_to_bytes(batch.points.streams + j * BatchValues::kApart,
                           cols * batch.points.pitch)) {
        lanes = nullptr;
        fill(batch.points, scaling.zero_point, 0);
      }
    const Kernels& kernels = lanes ? *lanes : floats;
    for (int row = 0, left = ceil_div(rows, kernels.tallest); left > 0; --left) {
      const int height = (rows - row) / left;
      right &= kernels.of_height[height - 1](kernels.a.at(row, 0), batch,
                                             {sums.at(row, col), sums.pitch}, sums_apart);
      row += height;
    }
  };
  // With more rows, a batch is read again, and must stay in the cache.
  const int most = lesser(lesser(BatchValues::room(scaling.scale, b.cols), 32),
                          BatchValues::room(scaling.zero_point, b.cols));
  const int apart = b.rows / kStreams, left_over = b.rows % kStreams;
  for (int col = 0; col < apart; col += most) add(col, lesser(most, apart - col), apart, apart);
  // Every stream reads these, and the sums of all but the first fall in the row's padding.
  if (left_over) add(b.rows - left_over, left_over, 0, left_over);
  return right;
}

template <class Decoder>
struct AsDecoded {
  static constexpr int of(int lane) { return Decoder::element_in(lane); }
};

// Puts packed floats in the order of the part's decoder.
Kernels prepare_floats(const Part& b, PackedA a, int rows) {
  Kernels kernels;
  with_decoder(b, [&](auto* decoder) {
    using Decoder = std::remove_pointer_t<decltype(decoder)>;
    if constexpr (Decoder::element_in(1) != 1)
      for (int row = 0; row < rows; ++row)
        for (int at = 0; at < b.cols; at += kLanes)
          store(a.at(row, at), permute<AsDecoded<Decoder>>(load(a.at(row, at))));
    kernels = Kernels::of<FloatSteps<Decoder>>(a);
  });
  return kernels;
}

// Packs floats again, for the part's lane decoder. Returns for how many of a row's that is exact.
int prepare_lanes(const Product& p, const Part& b, PackedA a, int rows, PackedA to,
                  Kernels& kernels) {
  int depth = 0;
  with_lane_decoder(p, b, [&](auto* decoder) {
    using Decoder = std::remove_pointer_t<decltype(decoder)>;
    using Steps = LaneSteps<Decoder>;
    const int steps = b.cols / Steps::kStep;
    for (int row = 0; row < rows; ++row)
      for (int step = 0; step < steps; ++step)
        if (!Decoder::pack_a(a.at(row, step * Steps::kStep), to.at(row, step * Steps::kFloatsOfA)))
          return;
    depth = steps * Steps::kStep;
    kernels = Kernels::of<Steps>(to);
  });
  return depth;
}

// False if the lane decoder missed a NaN, which leaves the sums unfinished.
bool multiply_with(bool lane_decoder, const Product& p, const CpuTile& tile, Scratch& scratch,
                   float* sums_data) {
  const PackedA a{scratch.a}, a_lanes{scratch.lanes};
  const Sums sums = Sums::zeroed(sums_data, tile);
  const bool integers = p.arithmetic == kInt32;
  for (int64_t k = 0; k < tile.depth; k += kDepth) {
    const int depth = lesser<int64_t>(kDepth, tile.depth - k);
    const Part b = Part::of_b(p, tile, k, depth).transposed();
    pack_values(Part::of_a(p, tile, k, depth), a);
    Kernels lanes;
    const int in_lanes = lane_decoder ? prepare_lanes(p, b, a, tile.rows, a_lanes, lanes) : 0;
    Kernels floats = prepare_floats(b, a, tile.rows);
    if (in_lanes &&
        !add_columns(floats, &lanes, tile.rows, b.piece(0, 0, b.rows, in_lanes), integers, sums))
      return false;
    floats.a = {a.at(0, in_lanes)};
    if (in_lanes < depth)
      add_columns(floats, nullptr, tile.rows, b.piece(0, in_lanes, b.rows, depth), integers, sums);
  }
  finish(p, tile, 0, 0, tile.rows, tile.cols, sums);
  return true;
}

}  // namespace

bool suits(const Product& p, const CpuTile& tile) {
  if (!p.low_precision || tile.rows > kMostRows || tile.k != 0 || tile.depth % kStep) return false;
  const Part columns = Part::of_b(p, tile, 0, kStep).transposed();
  return has_decoder(columns) && decoder_scales(columns);
}

void multiply(const Product& p, const CpuTile& tile, Scratch& scratch, float* sums_data) {
  if (!multiply_with(true, p, tile, scratch, sums_data))
    multiply_with(false, p, tile, scratch, sums_data);
}

}  // namespace onednn_ops::cpu::decoding
