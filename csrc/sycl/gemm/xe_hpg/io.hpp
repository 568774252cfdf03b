// How the kernels in xmx/ reach memory on Xe-HPG: a row, or a lane's column, at a time.
// xe/io.hpp describes the members.
#pragma once
#include "sycl/gemm/common/operands.hpp"
#include "sycl/gemm/xe_hpg/packed_rows.hpp"

namespace onednn_ops::gpu::xe_hpg {

struct Io {
  static bool suits_strips(const Lines& lines) {
    return lines.aligned(16, 16) && lines.length % 8 == 0 && lines.pitch_bytes < 1 << 24;
  }
  static bool suits_codes(const Lines& lines, int) { return lines.aligned(4, 4); }
  static bool suits_rows(const Gemm& p, int32_t) { return a_lines(p).aligned(4, 4); }

  static constexpr int kWidestStrip = 4;

  template <class Word, int Wide>
  class Strip {
   public:
    using Values = VectorOf<Word, kFragmentRows * Wide>;

    ONEDNN_OPS_INLINE Strip(const Matrix& m, const Tile<int32_t>& tile, int cols, int row, int col)
        : first_(reinterpret_cast<std::uintptr_t>(m.data) + 2 * offset_of(m, tile.group, row, 0) +
                 sizeof(Word) * col),
          pitch_(2 * m.row_stride),
          rows_(tile.row + tile.rows - row),
          cols_(cols - col) {}

    template <int I, int J>
    ONEDNN_OPS_INLINE Values load() const {
      Values to = {};
      for_each_run<I, J>([&](auto length, int first, std::uintptr_t at) ONEDNN_OPS_INLINE_LAMBDA {
        const auto run = isa::load_block<Word, length>(at);
        ONEDNN_OPS_EACH_FRAGMENT
        for (int i = 0; i < length; ++i) to[first + i] = run[i];
      });
      return to;
    }

    template <int I, int J>
    ONEDNN_OPS_INLINE void store(Values from) const {
      for_each_run<I, J>([&](auto length, int first, std::uintptr_t at) ONEDNN_OPS_INLINE_LAMBDA {
        VectorOf<Word, length> run;
        ONEDNN_OPS_EACH_FRAGMENT
        for (int i = 0; i < length; ++i) run[i] = from[first + i];
        isa::store_block<Word, length>(at, run);
      });
    }

   private:
    // Calls `move(fragments, their first component, address)`: for whole rows, or at an edge for
    // each fragment's.
    template <int I, int J, class Move>
    ONEDNN_OPS_INLINE void for_each_run(Move move) const {
      const auto address = [&](int r, int j) ONEDNN_OPS_INLINE_LAMBDA {
        return first_ + ((kFragmentRows * I + r) * pitch_ + uint32_t(sizeof(Word) * 8 * (J + j)));
      };
      if (rows_ >= kFragmentRows * (I + 1) && cols_ >= 8 * (J + Wide)) {
        ONEDNN_OPS_EACH_FRAGMENT
        for (int r = 0; r < kFragmentRows; ++r)
          move(std::integral_constant<int, Wide>{}, Wide * r, address(r, 0));
        return;
      }
      ONEDNN_OPS_EACH_FRAGMENT
      for (int r = 0; r < kFragmentRows; ++r) {
        if (rows_ <= kFragmentRows * I + r) return;
        ONEDNN_OPS_EACH_FRAGMENT
        for (int j = 0; j < Wide; ++j)
          if (cols_ > 8 * (J + j))
            move(std::integral_constant<int, 1>{}, Wide * r + j, address(r, j));
      }
    }

    const std::uintptr_t first_;
    const uint32_t pitch_;
    const int rows_, cols_;
  };

  // Past the last column, that one is read again, for accumulators that are never stored.
  template <int Bits>
  class Codes {
   public:
    ONEDNN_OPS_INLINE Codes(const Gemm& p, int group, int, int own_col, Span<int> span)
        : at_(detail::address_in(p.b, offset_of(p.b, group, span.begin, own_col))),
          left_(uint32_t(span.end - span.begin) / 8 * Bits) {
      each<kLinesAhead>([&](auto i) ONEDNN_OPS_INLINE_LAMBDA { prefetch(i * kLineBytes); });
    }

    template <int Count>
    ONEDNN_OPS_INLINE void read_next(Pairs (&to)[Count]) {
      each<Count>([&](auto i) ONEDNN_OPS_INLINE_LAMBDA {
        to[i] = detail::words_at<8>(at_ + sizeof(Pairs) * i);
        if (Bits == 4 ? left_ % kLineBytes == 0 : i % 2 == 0)
          prefetch(sizeof(Pairs) * i + kLinesAhead * kLineBytes);
      });
      at_ += sizeof(to), left_ -= sizeof(to);
    }

   private:
    static constexpr uint32_t kLineBytes = 64, kLinesAhead = 3;

    ONEDNN_OPS_INLINE void prefetch(uint32_t ahead) const {
      if (ahead < left_) isa::prefetch(at_ + ahead);
    }

    const char* at_;
    uint32_t left_;  // bytes
  };

  template <class S>
  using Rows = StagedRows<S>;
};

}  // namespace onednn_ops::gpu::xe_hpg
