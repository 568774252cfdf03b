// How the kernels in xmx/ reach memory on Xe2: by 2D blocks.
#pragma once
#include "sycl/gemm/xe/blocks.hpp"
#include "sycl/gemm/xe/packed_rows.hpp"

namespace onednn_ops::gpu::xe {

struct Io {
  static bool suits_strips(const Lines& lines) { return is_surface(lines); }
  static bool suits_codes(const Lines& lines, int bits) { return is_surface(lines, bits); }
  static bool suits_rows(const Gemm& p, int32_t shape) {
    const Lines a = a_lines(p);
    return shape == kShapeDecode ? a.aligned(4, 4) && a.pitch_bytes <= INT32_MAX
                                 : !p.a_rows && is_surface(a);
  }

  // Two 16-bit fragments side by side have rows of whole cache lines.
  static constexpr int kWidestStrip = 2;

  // Moves `Wide` neighbouring fragments of a matrix that has `cols` Words in a row. Those at
  // <I, J> are so many fragments down and across from (row, col). Outside the tile's rows and the
  // matrix's columns, loads give zero and stores do nothing.
  template <class Word, int Wide>
  class Strip {
   public:
    using Values = VectorOf<Word, kFragmentRows * Wide>;  // row by row

    ONEDNN_OPS_INLINE Strip(const Matrix& m, const Tile<int32_t>& tile, int cols, int row, int col)
        : at_(surface_of(m, tile.group, true, cols * int(sizeof(Word) / 2), tile.row + tile.rows),
              col, row) {}

    template <int I, int J>
    ONEDNN_OPS_INLINE Values load() const {
      return at_.template load_whole<16 * J, kFragmentRows * I, Values>();
    }
    template <int I, int J>
    ONEDNN_OPS_INLINE void store(Values from) const {
      at_.template store<16 * J, kFragmentRows * I>(from);
    }

   private:
    BlockCursor<8 * sizeof(Word), 16 * Wide, kFragmentRows> at_;
  };

  // A fragment's columns of b, from left to right. A transposed load gives each lane its own
  // column.
  template <int Bits>
  class Codes {
   public:
    ONEDNN_OPS_INLINE Codes(const Gemm& p, int group, int col, int, Span<int> span)
        : cursor_(surface_of<Bits>(p.b, group, false, p.k, p.n), span.begin / 32 * Bits, col) {
      each<kLinesAhead>([&](auto i)
                            ONEDNN_OPS_INLINE_LAMBDA { cursor_.prefetch<i * kLineWords>(); });
    }

    template <int Count>
    ONEDNN_OPS_INLINE void read_next(Pairs (&to)[Count]) {
      each<Count>([&](auto i) ONEDNN_OPS_INLINE_LAMBDA {
        Pairs one[1];
        cursor_.load_transposed<8 * i, 0>(one);
        to[i] = one[0];
        if constexpr (i % 2 == 0) cursor_.prefetch<8 * i + kLinesAhead * kLineWords>();
      });
      cursor_.move_right(8 * Count);
    }

   private:
    static constexpr int kLineWords = 16, kLinesAhead = 3;
    BlockCursor<32, 8, 16> cursor_;
  };

  template <class S>
  using Rows = std::conditional_t<S::kRowFragments == 1, GatheredRows<S>, BlockRows<S>>;
};

}  // namespace onednn_ops::gpu::xe
