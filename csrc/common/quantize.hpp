// What the backends' quantize kernels share: where blocks lie, their recipes, and their scales.
#pragma once
#include <type_traits>

#include "common/recipes.hpp"

namespace onednn_ops {

ONEDNN_OPS_INLINE bool is_packed(const Quantize& p) {
  return p.format == kFormatMxFp4 || p.format == kFormatNvFp4 || p.format == kFormatInt4;
}

ONEDNN_OPS_INLINE bool is_affine(const Quantize& p) {
  return p.format == kFormatInt4 || p.format == kFormatUInt8;
}

ONEDNN_OPS_INLINE int64_t block_count(const Quantize& p) {
  return p.groups * p.row_blocks * p.col_blocks;
}

// The byte that holds an element.
ONEDNN_OPS_INLINE uint8_t* data_at(const Quantize& p, int64_t group, int64_t row, int64_t col) {
  const int packed = is_packed(p);
  return p.data + (group * p.rows + row) * ((p.cols + packed) >> packed) + (col >> packed);
}

// The same problem with fewer and longer rows, where its memory allows.
inline Quantize with_rows_joined(Quantize p) {
  if (p.rows == 0 || p.cols == 0) return p;
  if (p.cols == 1) p.in.col_stride = 1;
  if (p.rows == 1) p.in.row_stride = p.cols * p.in.col_stride;
  if (p.block_rows == 1 && !p.tensor_scale && p.in.group_stride == p.rows * p.in.row_stride) {
    p.rows = p.row_blocks = p.groups * p.rows;
    p.groups = 1;
  }
  const bool whole_bytes = !is_packed(p) || p.cols % 2 == 0;
  const bool whole_blocks = p.block_rows == 1 ? p.cols % p.block_cols == 0 : p.col_blocks == 1;
  if (whole_bytes && whole_blocks && p.in.row_stride == p.cols * p.in.col_stride) {
    p.cols *= p.rows, p.block_cols *= p.block_rows, p.col_blocks *= p.row_blocks;
    p.rows = p.block_rows = p.row_blocks = 1;
    p.in.row_stride = p.cols * p.in.col_stride;
  }
  return p;
}

// Calls `body(recipe)`, for a problem that has elements to write.
template <class Body>
ONEDNN_OPS_INLINE void with_recipe(const Quantize& p, int64_t group, Body body) {
  const bool ceil = p.ceil;
  if (p.format == kFormatMxFp8)
    body(MxRecipe<E4M3>{{}, ceil});
  else if (p.format == kFormatMxFp4)
    body(MxRecipe<E2M1>{{}, ceil});
  else if (p.format == kFormatNvFp4 && !p.tensor_scale)
    body(NvRecipe{});
  else if (p.format == kFormatNvFp4)
    body(TwoLevelNvRecipe{{}, p.tensor_scale[group]});
  else if (p.format == kFormatMxFp8E5M2)
    body(MxRecipe<E5M2>{{}, ceil});
  else if (p.format == kFormatFp8)
    body(Float8Recipe<E4M3>{});
  else if (p.format == kFormatFp8E5M2)
    body(Float8Recipe<E5M2>{});
  else if (p.format == kFormatInt8)
    body(Int8Recipe{});
  else if (p.format == kFormatUInt8)
    body(UInt8Recipe{});
  else
    body(Int4Recipe{});
}

// The same, and for a problem that finds tensor scales.
template <class Body>
ONEDNN_OPS_INLINE void with_any_recipe(const Quantize& p, int64_t group, Body body) {
  if (p.format == kFormatNone)
    body(TensorScaleRecipe{});
  else
    with_recipe(p, group, body);
}

// Calls `body` with a recipe that has the problem's `include`, of which there are only three.
template <class Body>
ONEDNN_OPS_INLINE void with_measure(const Quantize& p, Body body) {
  if (p.format == kFormatNone)
    body(TensorScaleRecipe{});
  else if (is_affine(p))
    body(Int4Recipe{});
  else
    body(SymmetricRecipe{});
}

template <class Scale>
ONEDNN_OPS_INLINE void store_scale(const Quantize& p, int64_t block, Scale scale) {
  static_cast<Scale*>(p.scale)[block] = scale;
}

template <class Step>
ONEDNN_OPS_INLINE void store_scale(const Quantize& p, int64_t block, AffineScale<Step> scale) {
  store_scale(p, block, scale.step);
  p.zero_point[block] = scale.zero_point;
}

template <class Scale>
ONEDNN_OPS_INLINE Scale load_scale(const Quantize& p, int64_t block) {
  if constexpr (std::is_same_v<Scale, Int4Recipe::Scale> ||
                std::is_same_v<Scale, UInt8Recipe::Scale>)
    return {load_scale<decltype(Scale::step)>(p, block), p.zero_point[block]};
  else
    return static_cast<const Scale*>(p.scale)[block];
}

template <class Recipe>
using ScaleOf = typename Recipe::Scale;

}  // namespace onednn_ops
