// A router's choice of experts, and its backward pass. A sub-group takes a token.
#pragma once
#include <sycl/sycl.hpp>

#include "common/route.hpp"
#include "sycl/attributes.hpp"
#include "sycl/ops/route_launch.hpp"

namespace onednn_ops::gpu {

struct SubGroupLanes {
  sycl::sub_group lanes;

  ONEDNN_OPS_INLINE int32_t id() const { return lanes.get_local_linear_id(); }
  ONEDNN_OPS_INLINE int32_t count() const { return lanes.get_local_linear_range(); }
  ONEDNN_OPS_INLINE uint32_t max(uint32_t value) const {
    return sycl::reduce_over_group(lanes, value, sycl::maximum<uint32_t>());
  }
  ONEDNN_OPS_INLINE float sum(float value) const {
    return sycl::reduce_over_group(lanes, value, sycl::plus<float>());
  }
  ONEDNN_OPS_INLINE void barrier() const { sycl::group_barrier(lanes); }
};

template <class Body>
ONEDNN_OPS_INLINE void for_each_token(sycl::nd_item<1> item, const OnednnOpsRouter& router,
                                      Body body) {
  const sycl::sub_group lanes = item.get_sub_group();
  const int64_t sub_groups = lanes.get_group_linear_range();
  for (int64_t token = item.get_group(0) * sub_groups + lanes.get_group_linear_id();
       token < router.tokens; token += item.get_group_range(0) * sub_groups)
    body(RoutedToken(router, SubGroupLanes{lanes}, token));
}

struct RouteKernel {
  Route p;

  ONEDNN_OPS_WORK_GROUPS(RouteShape::kWorkItems, 8) void operator()(sycl::nd_item<1> item) const {
    for_each_token(item, p.router,
                   [&](const auto& token) ONEDNN_OPS_INLINE_LAMBDA { token.forward(p); });
  }
};

struct RouteBackwardKernel {
  RouteBackward p;

  ONEDNN_OPS_WORK_GROUPS(RouteShape::kWorkItems, 8) void operator()(sycl::nd_item<1> item) const {
    for_each_token(item, p.router,
                   [&](const auto& token) ONEDNN_OPS_INLINE_LAMBDA { token.backward(p); });
  }
};

}  // namespace onednn_ops::gpu
