// Quantizes what suits_dense_kernel. Each element is read once, and stays in a register.
#pragma once
#include "sycl/attributes.hpp"
#include "sycl/ops/quantize/vectors.hpp"

namespace onednn_ops::gpu {

struct QuantizeDenseKernel {
  using S = QuantizeShape;
  QuantizeLaunch launch;

  ONEDNN_OPS_WORK_GROUPS(S::kWorkItems, S::kDenseGroups)
  void operator()(sycl::nd_item<1> item) const {
    const Quantize& p = launch.p;
    const int64_t vectors_per_group = p.cols >> __builtin_ctz(S::kVector);
    const int64_t vectors = p.groups * vectors_per_group;
    const int id = item.get_local_id(0), team = 1 << launch.team_bits;
    constexpr int kTile = S::kWorkItems * S::kHeldVectors;

    for (int64_t tile = item.get_group(0) * kTile; tile < vectors;
         tile += item.get_group_range(0) * kTile) {
      const int left = min<int64_t>(vectors - tile, kTile);
      VectorValues values[S::kHeldVectors];
      with_float_type(p.in.type, [&](auto type) ONEDNN_OPS_INLINE_LAMBDA {
        using T = decltype(type);
        VectorWords<T> words[S::kHeldVectors];
        const T* from = static_cast<const T*>(p.in.data) + tile * S::kVector;
#pragma unroll
        for (int r = 0; r < S::kHeldVectors; ++r)
          words[r].read(from + min(r * S::kWorkItems + id, left - 1) * S::kVector);
#pragma unroll
        for (int r = 0; r < S::kHeldVectors; ++r) words[r].widen_to(values[r]);
      });

      Range ranges[S::kHeldVectors];
#pragma unroll
      for (int r = 0; r < S::kHeldVectors; ++r) measure_vector(p, values[r], ranges[r]);
      merge_in_teams(item, team, ranges);

#pragma unroll
      for (int r = 0; r < S::kHeldVectors; ++r) {
        if (r * S::kWorkItems + id >= left) break;
        const int64_t vector = tile + (r * S::kWorkItems + id);
        const int64_t group = p.tensor_scale ? split_index(vector, vectors_per_group).quotient : 0;
        with_recipe(p, group, [&](auto recipe) ONEDNN_OPS_INLINE_LAMBDA {
          const auto scale = recipe.scale(ranges[r]);
          if ((id & (team - 1)) == 0) store_scale(p, vector >> launch.team_bits, scale);
          const auto words = encode_vector<recipe.kBits>(recipe.encoder(scale), values[r]);
          words.write(p.data + vector * sizeof(words));
        });
      }
    }
  }
};

}  // namespace onednn_ops::gpu
