// PReLU's forward pass for int8, uint8 and int32, apart from the float kernels that it would slow.
#pragma once
#include "common/prelu.hpp"

namespace onednn_ops {

ONEDNN_OPS_INLINE bool has_integers(const Prelu& p) { return p.x.type >= kInt32; }

// Takes up to N columns of one line, which counts the rows of all groups.
template <class T, int N>
ONEDNN_OPS_INLINE void prelu_integers(const Prelu& p, int64_t line, int64_t col) {
  const auto [group, row_in_group] = divide(line, p.rows);
  PreluOffsets at = start_of_group(p, group, 0);
  const int64_t row = move_along(p.inner_rows, row_in_group, at);
  const int count = min<int64_t>(N, p.cols - col);
  const T* from = static_cast<const T*>(p.x.data) + at.x + offset_of(p.x, 0, row, col);

  Vector<T, N> x, out;
  if (count == N && p.x.col_stride == 1 && x.fits(from)) {
    x.read(from);
  } else {
    ONEDNN_OPS_EACH_LANE
    for (int i = 0; i < N; ++i) x.elements[i] = from[min(i, count - 1) * p.x.col_stride];
  }
  float slopes[N];
  load_cols(p.weight, at.weight, col, count, slopes);
  ONEDNN_OPS_EACH_LANE
  for (int i = 0; i < N; ++i) {
    T scaled;
    narrow(widen(x.elements[i]) * slopes[i], scaled);
    out.elements[i] = x.elements[i] > 0 ? x.elements[i] : scaled;  // float32 would round an int32
  }
  out.write(static_cast<T*>(p.out.data) + at.out + row * p.out.row_stride + col, count, 1);
}

template <int N>
ONEDNN_OPS_INLINE void prelu_integers(const Prelu& p, int64_t line, int64_t col) {
  if (p.x.type == kInt8)
    prelu_integers<int8_t, N>(p, line, col);
  else if (p.x.type == kUInt8)
    prelu_integers<uint8_t, N>(p, line, col);
  else
    prelu_integers<int32_t, N>(p, line, col);
}

}  // namespace onednn_ops
