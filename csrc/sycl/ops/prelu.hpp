// PReLU's one pass. prelu_launch.hpp says how the work is dealt.
#pragma once
#include "common/prelu.hpp"
#include "sycl/local_memory.hpp"
#include "sycl/ops/prelu_launch.hpp"

namespace onednn_ops::gpu {

template <bool Backward, bool IsPacked>
struct PreluKernel {
  using S = PreluShape;
  using Packed = uint32_t __attribute__((ext_vector_type(S::kPackedBytes / 4)));
  using Accumulators = float[S::kLongestVector];
  // Vectors that a work-item loads before it uses the first.
  static constexpr int kInFlight = 2;
  PreluParams q;

  // A work-item's position in its tile, and its remaining iterations.
  struct Cursor {
    int64_t row, vector;
    int left;
  };

  ONEDNN_OPS_INLINE void advance(Cursor& at) const {
    at.left -= q.slices, at.row += q.row_step, at.vector += q.vector_step;
    if (at.vector >= q.vectors_per_row) at.vector -= q.vectors_per_row, ++at.row;
  }

  template <int N>
  ONEDNN_OPS_INLINE void load_slopes(const PreluOffsets& start, int64_t vector,
                                     float (&slopes)[N]) const {
    const int count = q.p.cols_share ? N : min<int64_t>(N, q.p.cols - vector * N);
    load_cols(q.p.weight, start.weight, vector * N, count, slopes);
  }

  ONEDNN_OPS_INLINE void take_general(const PreluOffsets& start, Cursor at,
                                      Accumulators& sums) const {
    constexpr int N = S::kGeneralVector;
    float slopes[N];
    load_slopes(start, at.vector, slopes);
#pragma nounroll
    for (; at.left > 0; advance(at))
      prelu_vector<Backward, N>(q.p, start, at.row, at.vector * N,
                                min<int64_t>(N, q.p.cols - at.vector * N), slopes, sums);
  }

  // With no choice of type between them, the loads of several vectors overlap.
  template <class T>
  ONEDNN_OPS_INLINE void take_packed(const PreluOffsets& start, Cursor at,
                                     Accumulators& sums) const {
    constexpr int N = S::kPackedBytes / sizeof(T);
    const Prelu& p = q.p;
    const auto address = [](const Matrix& matrix, int64_t group_start, const Cursor& place)
                             ONEDNN_OPS_INLINE_LAMBDA {
                               return static_cast<T*>(matrix.data) + group_start +
                                      place.row * matrix.row_stride + place.vector * N;
                             };
    float slopes[N];
    load_slopes(start, at.vector, slopes);
#pragma nounroll
    while (at.left > 0) {
      Packed xs[kInFlight], grads[kInFlight];
      T* outs[kInFlight];
      const int left = at.left;
#pragma unroll
      for (int k = 0; k < kInFlight; ++k, advance(at)) {
        outs[k] = address(p.out, start.out, at);
        xs[k] = grads[k] = 0;
        if (at.left <= 0) continue;
        xs[k] = *reinterpret_cast<const Packed*>(address(p.x, start.x, at));
        if (Backward) grads[k] = *reinterpret_cast<const Packed*>(address(p.grad, start.grad, at));
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const auto x = bit_cast<Vector<T, N>>(xs[k]),
                   grad = bit_cast<Vector<T, N>>(Backward ? grads[k] : xs[k]);
        float scaled[N];
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const float value = widen(x.elements[i]), factor = widen(grad.elements[i]);
          scaled[i] = prelu_scaled(value, factor, slopes[i]);
          if (Backward) sums[i] += prelu_term(value, factor);
        }
        Vector<T, N> out;
        out.narrow_from(scaled);
        if (p.out.data && k * q.slices < left)
          *reinterpret_cast<Packed*>(outs[k]) = bit_cast<Packed>(out);
      }
    }
  }

  // Leaves the total of each lane's slices with its first.
  ONEDNN_OPS_INLINE void add_slices(sycl::nd_item<1> item, int slice, int count,
                                    Accumulators& sums) const {
    auto& shared = local_memory<float[S::kLongestVector][S::kWorkItems]>(item);
    const int id = item.get_local_id(0);
#pragma nounroll
    for (int live = q.slices; live > 1;) {
      const int half = ceil_div(live, 2);
      // A slice writes once, and then nothing changes what it wrote, so one barrier does.
      if (slice >= half && slice < live) {
#pragma unroll
        for (int i = 0; i < S::kLongestVector; ++i)
          if (i < count) shared[i][id] = sums[i];
      }
      sycl::group_barrier(item.get_group());
      if (slice + half < live) {
#pragma unroll
        for (int i = 0; i < S::kLongestVector; ++i)
          if (i < count) sums[i] += shared[i][id + half * q.lanes];
      }
      live = half;
    }
  }

  [[sycl::reqd_work_group_size(S::kWorkItems)]] void operator()(sycl::nd_item<1> item) const {
    const Prelu& p = q.p;
    const auto [line, lane] = divide<int>(item.get_local_id(0), q.lanes);
    const auto [team, slice] = divide(line, q.slices);

    const int64_t tile = q.first_tile + item.get_group(0) * q.teams + team;
    const auto [rest, strip] = divide(tile, q.strips);
    const auto [chunk, group] = divide(rest, p.groups);
    const PreluOffsets start = start_of_group(p, group, chunk);
    const int64_t vector = strip * q.lanes + lane, begin = chunk * q.turns_per_chunk;
    const bool works = team < q.teams && chunk < p.chunks && vector < q.vectors_per_row;

    Cursor at{begin + slice, vector,
              int(clamp<int64_t>(q.turns - begin, 0, q.turns_per_chunk)) - slice};
    if (p.cols_share) {
      const Division<int64_t> place = divide(at.row, q.vectors_per_row);
      at.row = place.quotient, at.vector = place.remainder;
    }
    Accumulators sums = {};
    if constexpr (IsPacked)
      with_float_type(p.x.type, [&](auto type) ONEDNN_OPS_INLINE_LAMBDA {
        if (works) take_packed<decltype(type)>(start, at, sums);
      });
    else if (works)
      take_general(start, at, sums);

    if (!Backward || !p.sums.data) return;
    if (p.cols_share) {
#pragma unroll
      for (int i = 1; i < S::kLongestVector; ++i) sums[0] += sums[i];
    }
    const int count = p.cols_share ? 1 : q.vector_length;
    add_slices(item, team < q.teams ? slice : q.slices, count, sums);
    if (works && slice == 0)
      store_vector(p.sums, start.sums + vector * count * p.sums.col_stride,
                   min<int64_t>(count, p.cols - vector * count), sums, p.sums.col_stride);
  }
};

}  // namespace onednn_ops::gpu
