#include "cpu/gemm/gemv_quantized.hpp"

#include "cpu/dequantize/lane_dequantizers.hpp"
#include "cpu/gemm/gemv_batch.hpp"
#include "cpu/gemm/gemv_digits.hpp"
#include "cpu/gemm/gemv_stored_blocks.hpp"

namespace onednn_ops::cpu::gemv_quantized {
namespace {

// Streams are fetched into L2 this far ahead, which lasts while a batch's scales are widened.
constexpr int kBytesAhead = 3072;

// Where columns are split before their products, this much of each at a time. The parts stay in L1.
constexpr int kSplitK = kLanes == 16 ? 512 : kBlockK;

// Many rows of a outgrow L1, so where there are registers for it, two columns share each load.
constexpr int columns_to_a_load(int rows) { return kLanes == 16 && rows > 2 ? 2 : 1; }

// As StoredBlocks, for any blocks.
template <int Step>
struct WidenedBlocks {
  const ColumnValues points, scales;

  ONEDNN_OPS_INLINE WidenedBlocks(const Batch& batch, int col, int stream)
      : points(batch.points, stream, col, Step), scales(batch.scales, stream, col, Step) {}
  ONEDNN_OPS_INLINE Bytes point_in_every_byte(int stream, int64_t k) const {
    return Bytes(points.of_each_lane(stream, k));
  }
  ONEDNN_OPS_INLINE Vec scale(int stream, int64_t k) const {
    return Step > kStep ? scales.of_each_lane(stream, k) : *scales.at(stream, k) - Vec{};
  }
};

// Adds one step of `Cols` streams' products with each row. `x` is a's first row, from the step on.
// `together` gives Cols, and `has_step_acc` whether a step needs registers for accumulators of its
// own.
template <class Dequantizer>
struct FloatSteps {
  static constexpr int kBits = Dequantizer::kBits, kStep = cpu::kStep, kFloatsOfA = kStep;
  static constexpr int kHeight = kRowsAtOnce;
  static constexpr float kDivisor = Dequantizer::kDivisor;
  template <int Streams>
  using BlocksOf = WidenedBlocks<kStep>;
  static constexpr int together(int rows) { return columns_to_a_load(rows); }
  static constexpr bool has_step_acc(int rows) { return rows == 1 && Dequantizer::kMultiplies; }
  static constexpr bool splits_first(int) { return false; }
  static constexpr bool met_nan() { return false; }

  template <int Cols, int Rows>
  ONEDNN_OPS_INLINE void add(const float* x, const uint8_t* bytes, int64_t apart, int stream,
                             int64_t k, const WidenedBlocks<kStep>& blocks,
                             Vec (*columns)[Rows]) const {
    const ColumnValues &points = blocks.points, &scales = blocks.scales;
    Vec(&acc)[Rows] = columns[0];
    if constexpr (has_step_acc(Rows)) {
      // With one row, scaling the accumulator takes fewer multiplications than scaling the weights.
      Vec unscaled = {};
      dequantize_step<Dequantizer>(
          bytes, k, points.of_each_element(stream), [](int64_t) { return 1.f; },
          [&](int at, Vec weights) ONEDNN_OPS_INLINE_LAMBDA {
            unscaled = at ? unscaled + load(x + at) * weights : load(x) * weights;
          });
      return void(acc[0] += unscaled * *scales.at(stream, k));
    }
    const auto dequantize_next = [&](int j, auto body) ONEDNN_OPS_INLINE_LAMBDA {
      dequantize_step<Dequantizer>(bytes + j * apart, k, points.of_each_element(stream + j),
                                   scales.of_each_element(stream + j), body);
    };
    Vec second[kStep / kLanes];
    if constexpr (Cols == 2)
      dequantize_next(
          1, [&](int at, Vec weights) ONEDNN_OPS_INLINE_LAMBDA { second[at / kLanes] = weights; });
    dequantize_next(0, [&](int at, Vec weights) ONEDNN_OPS_INLINE_LAMBDA {
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) {
        const float* const from = x + i * PackedA::kPitch + at;
        const Vec values = Cols == 2 ? Vec(load_once(from)) : load(from);
        acc[i] += values * weights;
        if constexpr (Cols == 2) columns[1][i] += values * second[at / kLanes];
      }
    });
  }
};

template <class Dequantizer, bool Stored = false>
struct LaneSteps {
  static constexpr int kBits = Dequantizer::kBits, kStep = Dequantizer::kStep;
  static constexpr int kFloatsOfA = Dequantizer::kVecs * kLanes;
  // Pairs need a second set of accumulators, for the scale.
  static constexpr int kHeight = Dequantizer::kPairs ? kRowsAtOnce / 2 : kRowsAtOnce;
  static constexpr float kDivisor = Dequantizer::kDivisor;
  Dequantizer dequantizer;

  static constexpr uint32_t first_element(int lane) { return lane * kStep / kLanes; }
  template <int Streams>
  using BlocksOf =
      std::conditional_t<Stored, StoredBlocks<Dequantizer::kHasPoints, LaneSteps, Streams>,
                         WidenedBlocks<kStep>>;

  static constexpr int together(int rows) {
    // The processor does not look far enough ahead to overlap two columns' additions by itself.
    if (kLanes == 8 && rows <= 2) return 4 / rows;
    return Dequantizer::kPairs ? 1 : columns_to_a_load(rows);
  }
  // The scale goes on the accumulators or on float weights, whichever are fewer.
  static constexpr bool has_step_acc(int rows) {
    return Dequantizer::kScaled && (Dequantizer::kPairs || rows < Dequantizer::kVecs);
  }
  // Whether columns are split ahead of their products, so that many rows do not wait for a split.
  static constexpr bool splits_first(int rows) { return Dequantizer::kReloads && rows > 2; }
  ONEDNN_OPS_INLINE bool met_nan() const { return dequantizer.met_nan(); }

  template <int Cols, class Values>
  ONEDNN_OPS_INLINE void split(const uint8_t* bytes, int64_t apart, int stream, int64_t k,
                               const Values& blocks, Words (&parts)[Cols][2]) {
#pragma GCC unroll 4
    for (int j = 0; j < Cols; ++j)
      dequantizer.split(load_once(bytes + j * apart), blocks.point_in_every_byte(stream + j, k),
                        parts[j]);
  }

  template <int Cols, int Rows, class Values>
  ONEDNN_OPS_INLINE void add(const float* x, const uint8_t* bytes, int64_t apart, int stream,
                             int64_t k, const Values& blocks, Vec (*acc)[Rows]) {
    Words parts[Cols][2];
    split(bytes, apart, stream, k, blocks, parts);
    if constexpr (Dequantizer::kReloads) asm("" : "+m"(parts));
    add_parts<Cols>(x, parts, stream, k, blocks, acc);
  }

  template <int Cols, int Rows, class Values>
  ONEDNN_OPS_INLINE void add_parts(const float* x, const Words (*parts)[2], int stream, int64_t k,
                                   const Values& blocks, Vec (*acc)[Rows]) const {
    constexpr bool kStepAccumulators = has_step_acc(Rows);
    Vec step_acc[Cols][Rows];
#pragma GCC unroll 8
    for (int v = 0; v < Dequantizer::kVecs; ++v) {
      Vec values[Rows];
#pragma GCC unroll 4
      for (int j = 0; j < Cols; ++j) {
        auto weights = dequantizer.weights(parts[j], v);
        if constexpr (Dequantizer::kScaled && !kStepAccumulators)
          weights *= blocks.scale(stream + j, k);
#pragma GCC unroll 8
        for (int i = 0; i < Rows; ++i) {
          const float* const from = x + i * PackedA::kPitch + v * kLanes;
          if (j == 0) values[i] = Cols > 1 ? Vec(load_once(from)) : load(from);
          Vec& sum = kStepAccumulators ? step_acc[j][i] : acc[j][i];
          sum = kStepAccumulators && v == 0 ? Dequantizer::multiply(values[i], weights)
                                            : Dequantizer::multiply_add(sum, values[i], weights);
          keep_in_order(sum);
        }
      }
    }
    if constexpr (kStepAccumulators)
#pragma GCC unroll 16
      for (int i = 0; i < Cols * Rows; ++i)
        acc[i / Rows][i % Rows] +=
            step_acc[i / Rows][i % Rows] * blocks.scale(stream + i / Rows, k);
  }
};

// Gives the dot products of each row with a column of `Cols` streams, as vectors whose lanes are
// still to be added.
template <int Cols, class Steps, int Rows>
ONEDNN_OPS_INLINE void dot_products(Steps& steps, const float* a, const Batch& batch, int col,
                                    int first_stream, Vec (&acc)[Rows][kStreams]) {
  constexpr int kStepBytes = Steps::kStep * Steps::kBits / 8;
  const typename Steps::template BlocksOf<Cols> blocks(batch, col, first_stream);
  const int64_t apart = batch.stream_bytes, ahead = batch.bytes_ahead, k_size = batch.k_size;
  const uint8_t* bytes = batch.bytes + col * batch.column_bytes + first_stream * apart;
  constexpr int kTogether = Steps::together(Rows);
  static_assert(Cols % kTogether == 0);
  Vec partial[Cols][Rows];
#pragma GCC unroll 16
  for (int i = 0; i < Rows * Cols; ++i) partial[i / Rows][i % Rows] = Vec{};

  constexpr int kSplitSteps = kSplitK / Steps::kStep;
  [[maybe_unused]] Words parts[kSplitSteps][Cols][2];

#pragma GCC unroll 1
  for (int64_t k = 0; k < k_size; k += Steps::kStep, bytes += kStepBytes, a += Steps::kFloatsOfA) {
    if constexpr (Steps::splits_first(Rows))
      if (k % kSplitK == 0)
        for (int64_t step = 0; step < min<int64_t>(kSplitSteps, (k_size - k) / Steps::kStep);
             ++step)
          steps.split(bytes + step * kStepBytes, apart, 0, k + step * Steps::kStep, blocks,
                      parts[step]);
    // Where a cache line covers several steps, the streams prefetch in turn, unless the counter
    // would cost more than it saves.
    constexpr int kTurns = kLanes == 8 && kStepBytes > 16 ? 1 : min(Cols, kCacheLine / kStepBytes);
#pragma GCC unroll 4
    for (int j = 0; j < Cols; j += kTurns)
      __builtin_prefetch(bytes + ahead + (j + uint64_t(k) / Steps::kStep % kTurns) * apart, 0, 2);
#pragma GCC unroll 4
    for (int j = 0; j < Cols; j += kTogether) {
      // Reading a again is better than the copies that the compiler would keep and spill.
      if (Rows * Steps::kFloatsOfA / kLanes > kRegisters / 4) asm volatile("" : "+r"(a));
      if constexpr (Steps::splits_first(Rows))
        steps.template add_parts<kTogether>(a, parts[uint64_t(k) / Steps::kStep % kSplitSteps] + j,
                                            j, k, blocks, partial + j);
      else
        steps.template add<kTogether>(a, bytes + j * apart, apart, j, k, blocks, partial + j);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < Rows * Cols; ++i)
    acc[i % Rows][first_stream + i / Rows] = partial[i / Rows][i % Rows] * Steps::kDivisor;
}

template <class Steps, int Rows>
bool add_batch(const float* a, const Batch& batch, Accumulators acc, int apart) {
  constexpr int kFewerCols = Rows > 4 && Steps::has_step_acc(Rows) ? 1 : 2;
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
      reduce_lanes(row, totals);
#pragma GCC unroll 4
      for (int j = 0; j < kStreams; ++j) reinterpret_cast<T*>(to)[j * apart] += totals[j];
    };
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      if (!batch.gemm_int32) {
        add(float{}, lanes[i], acc.at(i, col));
        continue;
      }
#pragma GCC unroll 4
      for (Vec& vector : lanes[i]) vector = Vec(to_integers(vector));
      add(uint32_t{}, lanes[i], acc.at(i, col));
    }
  }
  return !steps.met_nan();
}

template <class Steps, int... I>
Kernels kernels_of(PackedA a, std::integer_sequence<int, I...>) {
  return {{add_batch<Steps, I + 1>...}, Steps::kHeight, a};
}
template <class Steps>
Kernels kernels_of(PackedA a) {
  return kernels_of<Steps>(a, std::make_integer_sequence<int, Steps::kHeight>{});
}

// The rows of `b` are the GEMM's columns. `floats` is the general path, used without `lanes` or
// where that cannot take the zero points. Returns false if one of `lanes` does.
bool add_columns(const Kernels& floats, const Kernels* lanes, int rows, const Part& b,
                 bool gemm_int32, Accumulators acc) {
  const Scaling& scaling = b.scaling;
  const int bits = bits_of(b.matrix.type);
  Batch batch;
  batch.k_size = b.cols, batch.gemm_int32 = gemm_int32;
  batch.column_bytes = b.matrix.row_stride * bits / 8;
  const bool reads_stored = lanes && lanes->reads_stored;
  batch.bytes_ahead = ceil_div(reads_stored ? kBytesAhead / 3 : kBytesAhead, b.cols * bits / 8) *
                      batch.column_bytes;

  bool right = true;
  const auto add = [&](int col, int cols, int apart, int acc_apart) {
    const auto fill = [&](BatchValues& values, const Blocks& blocks, float absent) {
      for (int j = 0; j < kStreams; ++j)
        values.fill(j, blocks, b.piece(col + j * apart, 0, cols, b.cols), absent);
    };
    batch.bytes = b.bytes(col), batch.cols = cols, batch.stream_bytes = apart * batch.column_bytes;
    if (reads_stored) {
      batch.stored_scales = StoredValues::of(scaling.scale, b.piece(col, 0, cols, b.cols), apart);
      batch.stored_points =
          StoredValues::of(scaling.zero_point, b.piece(col, 0, cols, b.cols), apart);
    } else {
      fill(batch.scales, scaling.scale, 1);
      fill(batch.points, scaling.zero_point, 0);
    }
    for (int j = 0; lanes && !reads_stored && j < kStreams; ++j)
      if (!points_to_bytes(batch.points.streams + j * BatchValues::kApart,
                           cols * batch.points.pitch)) {
        lanes = nullptr;
        fill(batch.points, scaling.zero_point, 0);
      }
    const Kernels& kernels = lanes ? *lanes : floats;
    for (int row = 0, left = ceil_div(rows, kernels.tallest); left > 0; --left) {
      const int height = (rows - row) / left;
      right &= kernels.of_height[height - 1](kernels.a.at(row, 0), batch,
                                             {acc.at(row, col), acc.pitch}, acc_apart);
      row += height;
    }
    if (reads_stored) right &= was_read_right(b, batch);
  };
  // With more rows, a batch is read again, and must stay in the cache.
  const int batch_cols = min(min(BatchValues::room(scaling.scale, b.cols), 32),
                             BatchValues::room(scaling.zero_point, b.cols));
  const int apart = b.rows / kStreams, left_over = b.rows % kStreams;
  for (int col = 0; col < apart; col += batch_cols)
    add(col, min(batch_cols, apart - col), apart, apart);
  // Every stream reads these, and the accumulators of all but the first fall in the row's padding.
  if (left_over) add(b.rows - left_over, left_over, 0, left_over);
  return right;
}

template <class Dequantizer>
struct AsDequantized {
  static constexpr int of(int lane) { return Dequantizer::element_in(lane); }
};

// Puts packed floats in the order of the part's dequantizer.
Kernels prepare_floats(const Part& b, PackedA a, int rows) {
  Kernels kernels;
  with_dequantizer(b, [&](auto* dequantizer) {
    using Dequantizer = std::remove_pointer_t<decltype(dequantizer)>;
    if constexpr (Dequantizer::element_in(1) != 1)
      for (int row = 0; row < rows; ++row)
        for (int at = 0; at < b.cols; at += kLanes)
          store(a.at(row, at), permute<AsDequantized<Dequantizer>>(load(a.at(row, at))));
    kernels = kernels_of<FloatSteps<Dequantizer>>(a);
  });
  return kernels;
}

// Repacks a for the lane dequantizer. Returns how many leading elements of a row stay exact.
int prepare_lanes(const Gemm& p, const Part& b, PackedA a, int rows, PackedA to, Kernels& kernels) {
  int k_size = rows == 1 ? prepare_digits(p, b, a.at(0, 0), to, kernels) : 0;
  if (k_size) return k_size;
  with_lane_dequantizer(p, b, [&](auto* dequantizer) {
    using Dequantizer = std::remove_pointer_t<decltype(dequantizer)>;
    using Steps = LaneSteps<Dequantizer>;
    const int steps = b.cols / Steps::kStep;
    for (int row = 0; row < rows; ++row)
      for (int step = 0; step < steps; ++step)
        if (!Dequantizer::pack_a(a.at(row, step * Steps::kStep),
                                 to.at(row, step * Steps::kFloatsOfA)))
          return;
    k_size = steps * Steps::kStep;
    kernels = kernels_of<Steps>(to);
    if constexpr (Dequantizer::kScaled && !Dequantizer::kPairs)
      if (can_read_stored(b))
        kernels = kernels_of<LaneSteps<Dequantizer, true>>(to), kernels.reads_stored = true;
  });
  return k_size;
}

// A kernel prefetches only what follows its first columns. Those can arrive while a is packed.
void start_streams(const Part& b) {
  constexpr int kLines = 8;
  for (int j = 0; j < kStreams; ++j)
    for (int line = 0; line < kLines; ++line)
      __builtin_prefetch(b.bytes(j * (b.rows / kStreams)) + line * kCacheLine, 0, 2);
}

// False if the lanes' kernel met a value that it cannot take, which leaves the accumulators
// unfinished.
bool multiply_with(bool lane_dequantizer, const Gemm& p, const CpuTile& tile, Scratch& scratch,
                   float* acc_data) {
  const PackedA a{scratch.a}, a_lanes{scratch.lanes};
  const Accumulators acc = Accumulators::zeroed(acc_data, tile);
  const bool gemm_int32 = p.arithmetic == kInt32;
  for (int64_t k = 0; k < tile.k_size; k += kBlockK) {
    const int k_size = min<int64_t>(kBlockK, tile.k_size - k);
    const Part b = Part::of_b(p, tile, k, k_size).transposed();
    start_streams(b);
    pack_values(Part::of_a(p, tile, k, k_size), a);
    Kernels lanes;
    const int in_lanes = lane_dequantizer ? prepare_lanes(p, b, a, tile.rows, a_lanes, lanes) : 0;
    Kernels floats = prepare_floats(b, a, tile.rows);
    if (in_lanes &&
        !add_columns(floats, &lanes, tile.rows, b.piece(0, 0, b.rows, in_lanes), gemm_int32, acc))
      return false;
    floats.a = {a.at(0, in_lanes)};
    if (in_lanes < k_size)
      add_columns(floats, nullptr, tile.rows, b.piece(0, in_lanes, b.rows, k_size), gemm_int32,
                  acc);
  }
  finish(p, tile, 0, 0, tile.rows, tile.cols, acc);
  return true;
}

}  // namespace

bool suits(const Gemm& p, const CpuTile& tile) {
  if (!p.low_precision || tile.rows > kMaxRows || tile.k != 0 || tile.k_size % kStep) return false;
  const Part columns = Part::of_b(p, tile, 0, kStep).transposed();
  return has_dequantizer(columns) && dequantizer_applies_scales(columns);
}

void multiply(const Gemm& p, const CpuTile& tile, Scratch& scratch, float* acc_data) {
  if (!multiply_with(true, p, tile, scratch, acc_data))
    multiply_with(false, p, tile, scratch, acc_data);
}

}  // namespace onednn_ops::cpu::gemv_quantized
