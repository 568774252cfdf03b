// Quantizes with given scales and zero points.
#include "common/quantize_static.hpp"

#include "cpu/operators.hpp"
#include "cpu/ops/vectors.hpp"

namespace onednn_ops::cpu {

void run(const QuantizeStatic& p, int threads) {
  share_vectors(threads, p.groups * p.rows, p.cols, 1, [&](int64_t line, int64_t col, auto length) {
    quantize_static_vector<length>(p, line, col);
  });
}

}  // namespace onednn_ops::cpu
