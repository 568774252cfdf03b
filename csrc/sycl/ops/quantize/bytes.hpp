// Encodes 4-bit elements a byte at a time, each under its own block's stored scale.
#pragma once
#include <sycl/sycl.hpp>

#include "common/access.hpp"
#include "sycl/ops/quantize/shapes.hpp"

namespace onednn_ops::gpu {

struct QuantizeBytesKernel {
  Quantize p;

  [[sycl::reqd_work_group_size(QuantizeShape::kWorkItems)]] void operator()(
      sycl::nd_item<1> item) const {
    const int64_t row_bytes = ceil_div(p.cols, 2);
    for (int64_t byte = item.get_global_id(0); byte < p.groups * p.rows * row_bytes;
         byte += item.get_global_range(0)) {
      const Division<int64_t> in_row = divide(byte, row_bytes);
      const Division<int64_t> in_group = divide(in_row.quotient, p.rows);
      const int64_t group = in_group.quotient, row = in_group.remainder;
      const int64_t block_row = group * p.row_blocks + divide(row, p.block_rows).quotient;
      uint32_t codes = 0;
#pragma nounroll
      for (int64_t col = 2 * in_row.remainder; col < min(2 * in_row.remainder + 2, p.cols); ++col) {
        const int64_t block = block_row * p.col_blocks + divide(col, p.block_cols).quotient;
        const float value = load_one(p.in, offset_of(p.in, group, row, col));
        with_recipe(p, group, [&](auto recipe) ONEDNN_OPS_INLINE_LAMBDA {
          if constexpr (recipe.kBits == 4) {
            const auto scale = load_scale<ScaleOf<decltype(recipe)>>(p, block);
            codes |= recipe.encoder(scale)(value) << (col & 1) * 4;
          }
        });
      }
      p.data[byte] = codes;
    }
  }
};

}  // namespace onednn_ops::gpu
