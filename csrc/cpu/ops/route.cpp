// A router's choice of experts, and its backward pass. A thread takes whole tokens.
#include "common/route.hpp"

#include "cpu/operators.hpp"
#include "cpu/threads.hpp"

namespace onednn_ops::cpu {
namespace {

struct OneLane {
  static constexpr int32_t id() { return 0; }
  static constexpr int32_t count() { return 1; }
  static uint32_t max(uint32_t value) { return value; }
  static float sum(float value) { return value; }
  static void barrier() {}
};

template <class Body>
void share_tokens(const OnednnOpsRouter& router, int threads, Body body) {
  const int64_t per_task = ceil_div(int64_t(kSerialWork), int64_t{router.experts} * router.top_k);
  run_tasks(threads, ceil_div(router.tokens, per_task), [&](int64_t task) {
    for (int64_t token = task * per_task; token < min(router.tokens, (task + 1) * per_task);
         ++token)
      body(RoutedToken(router, OneLane{}, token));
  });
}

}  // namespace

void run(const Route& p, int threads) {
  share_tokens(p.router, threads, [&](const auto& token) { token.forward(p); });
}

void run(const RouteBackward& p, int threads) {
  share_tokens(p.router, threads, [&](const auto& token) { token.backward(p); });
}

}  // namespace onednn_ops::cpu
