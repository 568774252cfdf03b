#include "cpu/gemm/amx_gemm_transposed.hpp"

#include "cpu/dequantize/rows.hpp"

namespace onednn_ops::cpu::amx_gemm_transposed {
#if ONEDNN_OPS_LANES == 16

namespace {

using transposed::PackedA;
using transposed::Pairing;

// How many bfloat16 it should take to hold each weight's float32 value.
int terms_of(const Part& b) {
  if (BFloat16Pairs::may_hold(b.matrix.type, b.scaling)) return 1;
  return b.matrix.type == kUInt4 && bits_of(b.scaling.scale.values.type) == 16 ? 2 : kMaxTerms;
}

// Each extra bfloat16 term costs packing time, which takes two more rows to earn back.
int min_rows(const Part& b) { return kMinAmxRows + 2 * (terms_of(b) - 1); }

// Whether weights are looked up in a table of bfloat16, which has room for two terms or two blocks.
constexpr bool has_table(int bits, int terms) { return bits == 4 && terms < kMaxTerms; }

ONEDNN_OPS_INLINE Vec top_term(Vec values) { return Vec(Words(values) & 0xffff0000); }

template <int Terms, class Dequantizer, class Values>
ONEDNN_OPS_INLINE void look_up_step(const uint8_t* bytes, int k, Values points, Values scales,
                                    Pairing& pair, float* to) {
  const auto table_at = [&](int k) ONEDNN_OPS_INLINE_LAMBDA {
    return Dequantizer(points(k), scales(k)).table();
  };
  const Vec first = table_at(k);
  const Halves table = Halves(Terms == 2 ? pair(top_term(first), first - top_term(first))
                                         : pair(first, table_at(k + kStep - Dequantizer::kBlock)));
  // Word i gets byte i at the top of both halves, and each half then twice its own code.
  const Words byte_of_word = each_lane<Words>([](uint32_t i) { return i * 0x01000100 | 0x800080; });
  const Halves codes = Halves(look_up_near(repeat_16_bytes(bytes), Bytes(byte_of_word)));
  const Halves index = codes >> Halves(Words{} + (11 << 16 | 7)) & 0x1e;
  const Words second_block =
      each_lane<Words>([](uint32_t i) { return 2 * i / Dequantizer::kBlock * 0x10001; });
  store(to, Vec(look_up_halves(table, index | Halves(second_block))));
  if (Terms == 2) store(to + kTermsApart, Vec(look_up_halves(table, index | 1)));
}

// Each term takes the top 8 bits of what the ones before it left.
template <int Terms, class Dequantizer, class Values>
ONEDNN_OPS_INLINE void split_step(const uint8_t* bytes, int k, Values points, Values scales,
                                  Pairing& pair, float* to) {
  Vec left[kStep / kLanes];
  dequantize_step<Dequantizer>(bytes, k, points, scales,
                               [&](int at, Vec values) ONEDNN_OPS_INLINE_LAMBDA {
                                 left[at / kLanes] = in_order<Dequantizer>(values);
                               });
#pragma GCC unroll 2
  for (int term = 1; term < Terms; ++term, to += kTermsApart) {
    store(to, Vec(pair.noted(Words(left[0]) >> 16 | Words(top_term(left[1])))));
    for (Vec& values : left) values -= top_term(values);
  }
  store(to, Vec(pair(left[0], left[1])));
}

// The rows of `columns` are the GEMM's columns. These packers return false if bfloat16 would lose
// bits.
template <int Terms, class Dequantizer>
[[gnu::noinline]] bool dequantize(const Part& columns, float* pairs) {
  Pairing pair;
  const int together = kPieceSize / columns.cols;
  for (int first = 0; first < columns.rows; first += together, pairs += together * kPitch)
    for_each_step<Dequantizer::kBits>(
        columns.piece(first, 0, together, columns.cols),
        [&](int col, int k, const uint8_t* bytes, auto points, auto scales)
            ONEDNN_OPS_INLINE_LAMBDA {
              float* const to = pairs + col * kPitch + unsigned(k) / 2;
              if constexpr (has_table(Dequantizer::kBits, Terms))
                look_up_step<Terms, Dequantizer>(bytes, k, points, scales, pair, to);
              else
                split_step<Terms, Dequantizer>(bytes, k, points, scales, pair, to);
            });
  return Dequantizer::kFitsPairs || pair.exact();
}

bool copy(const Block& columns, float* pairs) {
  // The hardware prefetches several streams better than one.
  constexpr int kStreams = 4;
  Pairing pair;
  const int64_t apart = columns.row_stride;
  for (int col = 0, k_size = columns.cols; col < columns.rows; col += kStreams) {
    const BFloat16* const from = columns.row<BFloat16>(col);
    float* const to = pairs + col * kPitch;
    with_constant<kStreams>(columns.rows - col, [&](auto streams) ONEDNN_OPS_INLINE_LAMBDA {
      for (int k = 0; k < k_size; k += kStep)
        for (int j = 0; j < streams; ++j) {
          __builtin_prefetch(from + (j + kStreams) * apart + k, 0, 2);
          store(to + j * kPitch + k / 2, Vec(pair.noted(Words(load_bits(from + j * apart + k)))));
        }
    });
  }
  return pair.exact();
}

bool pack(const Part& columns, int terms, float* pairs) {
  if (columns.is_plain()) return copy(Block(columns), pairs);
  bool exact;
  with_dequantizer(columns, [&](auto* dequantizer) {
    using Dequantizer = std::remove_pointer_t<decltype(dequantizer)>;
    if constexpr (std::is_same_v<Dequantizer, UInt4Dequantizer>)
      if (terms == 2) return void(exact = dequantize<2, Dequantizer>(columns, pairs));
    if constexpr (!Dequantizer::kFitsPairs)
      if (terms > 1) return void(exact = dequantize<kMaxTerms, Dequantizer>(columns, pairs));
    exact = dequantize<1, Dequantizer>(columns, pairs);
  });
  return exact;
}

bool has_nan(const float* values, int count) {
  Ints found = {};
  for (int at = 0; at < count; at += kLanes) found |= load(values + at) != load(values + at);
  return any(Words(found));
}

class Kernel {
 public:
  static constexpr int kCols = kAmxBlock;

  static bool pairs_neighbours(const Part& b) {
    return b.is_plain() || has_table(bits_of(b.matrix.type), terms_of(b));
  }

  Kernel(const Gemm&, const CpuTile&, const Part& b, bool, Scratch& scratch)
      : b_(b.transposed()), terms_(terms_of(b)), pairs_(scratch.b) {}

  bool add(PackedA a, int vecs, int col, Accumulators acc, bool adds) const {
    const Part columns = b_.piece(col, 0, kCols, b_.cols);
    if (!pack(columns, terms_, pairs_)) return false;
    PrefetchPlan nothing;  // the packing loop already prefetches
    for (int row = 0, rows = vecs * kLanes; row < rows; row += kAmxBlock)
      multiply_on_amx({pairs_, kPitch, terms_, kTermsApart, a.at(0, row), PackedA::kPitch,
                       PackedA::kPanelFloats, columns.cols / kStep},
                      columns.rows, rows - row, {acc.at(0, row), acc.pitch}, adds, nothing);
    // Infinity times a term that is zero gives a NaN which the whole weight would not.
    return terms_ == 1 || !has_nan(acc.data, columns.rows * acc.pitch);
  }

 private:
  const Part b_;
  const int terms_;
  float* const pairs_;
};

}  // namespace

bool suits(const Gemm& p, const CpuTile& tile) {
  if (!has_amx() || !transposed::suits(p) || tile.k_size % kStep) return false;
  const Part columns = Part::of_b(p, tile, 0, kStep).transposed();
  return tile.rows >= min_rows(columns) &&
         (columns.is_plain() || (has_dequantizer(columns) && dequantizer_applies_scales(columns)));
}

int multiply(const Gemm& p, const CpuTile& tile, Scratch& scratch, float* acc_data) {
  const Amx::Claim claim;
  return transposed::multiply<Kernel>(p, tile, scratch, acc_data);
}

#else

bool suits(const Gemm&, const CpuTile&) { return false; }
int multiply(const Gemm&, const CpuTile&, Scratch&, float*) { return 0; }

#endif

}  // namespace onednn_ops::cpu::amx_gemm_transposed
