// The XMX engines' kernel variants. Each has a bit, and runs only if the caller trusts that bit.
#pragma once
#include <algorithm>
#include <vector>

#include "common/base.hpp"

namespace onednn_ops::gpu::xmx {

using Variant = OnednnOpsVariant;

inline bool has_kernel(const Variant& v) {
  const bool is_large = v.shape == kShapeLarge, is_decode = v.shape == kShapeDecode;
  if (v.family == kFamilyLowPrecision)
    return v.a_dense_k && (is_large || (is_decode && v.b_dense_k));
  if (v.type == kInt8) return false;
  switch (v.family) {
    case kFamilyGeneral:
      return v.a_dense_k || is_large;
    case kFamilyFused:
      return is_large || (v.a_dense_k && !is_decode);
    case kFamilyThroughGate:
      return v.a_dense_k && !is_decode;
    default:
      return v.a_dense_k && v.b_dense_k;
  }
}

// In the order of their bits.
inline const std::vector<Variant>& variants() {
  static const std::vector<Variant> all = [] {
    std::vector<Variant> found;
    for (int32_t family = 0; family < kFamilies; ++family)
      for (const int32_t shape : {kShapeDecode, kShapeMedium, kShapeLarge})
        for (const int32_t type : {kBFloat16, kFloat16, kInt8})
          for (int32_t dense = 0; dense < 4; ++dense)
            if (const Variant v{family, shape, type, dense >> 1, dense & 1}; has_kernel(v))
              found.push_back(v);
    return found;
  }();
  return all;
}

// Names the variant to the caller, and launches it if it is trusted. False if it is refused, so
// that another may serve.
template <class Engine, class Launch>
bool offer(OnednnOpsXmxCall& call, const Variant& variant, Launch launch) {
  const auto found = std::find_if(variants().begin(), variants().end(), [&](const Variant& other) {
    return !__builtin_memcmp(&other, &variant, sizeof(variant));
  });
  const uint64_t bit = uint64_t{1} << (found - variants().begin());
  if (found == variants().end() || bit & call.refused) return false;
  call.variant = bit;
  if (bit & call.trusted) launch(), call.ran = Engine::kNames[variant.shape - kShapeDecode];
  return true;
}

}  // namespace onednn_ops::gpu::xmx
