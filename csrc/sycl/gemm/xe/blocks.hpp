// 2D block messages, in virtual ISA. SPIR-V's form rebuilds the address for each message. Here one
// register holds it, and each message adds a constant offset.
//
// Where the hardware cannot add an offset, the compiler does, and garbles the address. That is any
// offset on Xe-HPC, and on the others one of 512 or more, or a column of 11 modulo 16.
#pragma once
#include "sycl/gemm/common/operands.hpp"
#include "sycl/gemm/xmx/intrinsics.hpp"

namespace onednn_ops::gpu::xe {

using namespace xmx;

// The rules of block loads and stores. A pitch of exactly 2^24 is known to fail on Xe2.
inline bool is_surface(const Lines& lines, int bits = 16) {
  constexpr int64_t kMax = 1 << 24;
  const int64_t width = lines.length * bits / 8;
  return lines.aligned(64, 16) && width >= 64 && width % 4 == 0 && width <= lines.pitch_bytes &&
         lines.pitch_bytes < kMax && lines.count <= kMax;
}

// One group's matrix, up to `lines` lines of `length` elements.
template <int Bits = 16>
ONEDNN_OPS_INLINE Surface surface_of(const Matrix& matrix, int group, bool dense_rows, int length,
                                     int lines) {
  const int pitch = dense_rows ? matrix.row_stride : matrix.col_stride;
  return {static_cast<char*>(matrix.data) + (group * matrix.group_stride * Bits >> 3),
          length * Bits >> 3, lines, pitch * Bits >> 3};
}

// `Count` blocks side by side, each of Cols x Rows elements of `Bits` bits, at a place in a
// surface. Offsets count elements and rows. All 16 lanes must take part. Without
// `HasOffsets`, a load moves a copy of the cursor, which Xe-HPC can run.
template <int Bits, int Cols, int Rows, int Count = 1, bool HasOffsets = true>
class BlockCursor {
 public:
  BlockCursor() = default;

  ONEDNN_OPS_INLINE BlockCursor([[maybe_unused]] Surface s, [[maybe_unused]] int x,
                                [[maybe_unused]] int y) {
    ONEDNN_OPS_VISA(
        "{\n"
        ".decl BASE v_type=G type=uq num_elts=8 alias=<%0, 0>\n"
        "mov (M1_NM, 1) BASE(0,0)<1> %1(0,0)<0;1,0>\n"
        "add (M1_NM, 1) %0(0,2)<1> %2(0,0)<0;1,0> 0xffffffff:d\n"
        "add (M1_NM, 1) %0(0,3)<1> %3(0,0)<0;1,0> 0xffffffff:d\n"
        "add (M1_NM, 1) %0(0,4)<1> %4(0,0)<0;1,0> 0xffffffff:d\n"
        "mov (M1_NM, 1) %0(0,5)<1> %5(0,0)<0;1,0>\n"
        "mov (M1_NM, 1) %0(0,6)<1> %6(0,0)<0;1,0>\n"
        "mov (M1_NM, 1) %0(0,7)<1> %7:d\n"
        "}\n" : "=rw"(address_) : "rw.u"(reinterpret_cast<std::uintptr_t>(s.base)),
        "rw.u"(s.width), "rw.u"(s.height), "rw.u"(s.pitch), "rw.u"(x), "rw.u"(y),
        "P"((Cols - 1) | (Rows - 1) << 8 | (Count - 1) << 16));
  }

  ONEDNN_OPS_INLINE void move_right([[maybe_unused]] int by) {
    ONEDNN_OPS_VISA(
        "add (M1_NM, 1) %0(0,5)<1> %0(0,5)<0;1,0> %1(0,0)<0;1,0>\n" : "+rw"(address_) : "rw.u"(by));
  }
  ONEDNN_OPS_INLINE void move_down([[maybe_unused]] int by) {
    ONEDNN_OPS_VISA(
        "add (M1_NM, 1) %0(0,6)<1> %0(0,6)<0;1,0> %1(0,0)<0;1,0>\n" : "+rw"(address_) : "rw.u"(by));
  }

#define READ(order)                                                                     \
  static_assert(sizeof(whole) * 16 * 8 == Bits * Cols * Rows * Count);                  \
  ONEDNN_OPS_VISA("lsc_load_block2d.ugm (M1, 1) %0:d%2.%3x%4x%5" order                  \
                  " flat[%1+(%6,%7)]\n" : "=rw"(whole) : "rw"(address_for<X, Y>()),     \
                  "P"(Bits), "P"(Count), "P"(Cols), "P"(Rows), "P"(HasOffsets ? X : 0), \
                  "P"(HasOffsets ? Y : 0))

  // As `store` takes it.
  template <int X, int Y, class T>
  ONEDNN_OPS_INLINE T load_whole() const {
    T whole = {};
    READ("nn");
    return whole;
  }

#define LOAD(name, order)                                                                  \
  template <int X, int Y, class T, int N>                                                  \
  ONEDNN_OPS_INLINE void name(T(&to)[N]) const {                                           \
    VectorOf<std::conditional_t<std::is_same_v<T, Halves>, short, int>, 8 * N> whole = {}; \
    READ(order);                                                                           \
    ONEDNN_OPS_EACH_FRAGMENT                                                               \
    for (int i = 0; i < 8 * N; ++i) to[i / 8][i % 8] = whole[i];                           \
  }
  // As Halves, 8 rows of one block at a time.
  LOAD(load, "nn")
  // As Pairs, 16 rows of one block at a time.
  LOAD(load_paired, "nt")
  // As Pairs, a row to each lane.
  LOAD(load_transposed, "tn")
#undef LOAD
#undef READ

  // Four fragments as Pairs, a row to each lane: two side by side from here, and two from `Apart`
  // rows below `other`. In separate variables they would be loaded into the same registers in turn.
  template <int X, int Apart>
  ONEDNN_OPS_INLINE void load_four_transposed([[maybe_unused]] const BlockCursor& other,
                                              Pairs (&to)[4]) const {
    static_assert(Bits == 32 && Cols == 8 && Rows == 16 && Count == 1);
    VectorOf<int, 32> whole = {};
#define ONE(i, at, from, x, y)                                  \
  ".decl TO" #i " v_type=G type=d num_elts=128 alias=<%0, " #at \
  ">\n"                                                         \
  "lsc_load_block2d.ugm (M1, 1) TO" #i ":d32.1x8x16tn flat[" from "+(" x "," y ")]\n"
    ONEDNN_OPS_VISA(
        "{\n" ONE(0, 0, "%1", "%5", "0") ONE(1, 512, "%2", "%6", "0") ONE(2, 1024, "%3", "%5", "%7")
            ONE(3, 1536, "%4", "%6", "%7") "}\n" : "=rw"(whole) : "rw"(address_for<X, 0>()),
        "rw"(address_for<X + 8, 0>()), "rw"(other.template address_for<X, Apart>()),
        "rw"(other.template address_for<X + 8, Apart>()), "P"(HasOffsets ? X : 0),
        "P"(HasOffsets ? X + 8 : 0), "P"(HasOffsets ? Apart : 0));
#undef ONE
    ONEDNN_OPS_EACH_FRAGMENT
    for (int i = 0; i < 32; ++i) to[i / 8][i % 8] = whole[i];
  }

  template <int X = 0, int Y = 0>
  ONEDNN_OPS_INLINE void prefetch() const {
    static_assert(kFits<X, Y>);
    ONEDNN_OPS_VISA(
        "lsc_load_block2d.ugm.ca.ca (M1, 1) %%null:d%1.%2x%3x%4nn flat[%0+(%5,%6)]\n" : : "rw"(
            address_),
        "P"(Bits), "P"(Count), "P"(Cols), "P"(Rows), "P"(X), "P"(Y));
  }

  // Component i of lane l is the block's element 16 * i + l.
  template <int X, int Y, class T>
  ONEDNN_OPS_INLINE void store([[maybe_unused]] T from) const {
    static_assert(kFits<X, Y>);
    ONEDNN_OPS_VISA(
        "lsc_store_block2d.ugm (M1, 1) flat[%0+(%5,%6)] %1:d%2.%3x%4nn\n" : : "rw"(address_),
        "rw"(from), "P"(Bits), "P"(Cols), "P"(Rows), "P"(X), "P"(Y));
  }

 private:
  template <int X, int Y>
  static constexpr bool kFits = X < 512 && Y < 512 && X % 16 != 11;

  template <int X, int Y>
  ONEDNN_OPS_INLINE int address_for() const {
    static_assert(kFits<X, Y>);
    BlockCursor from = *this;
    if constexpr (!HasOffsets && X) from.move_right(X);
    if constexpr (!HasOffsets && Y) from.move_down(Y);
    return from.address_;
  }

  int address_;  // the message's whole register, so not a value for each lane
};

}  // namespace onednn_ops::gpu::xe
