// Runs tasks on torch's OpenMP threads.
#pragma once
#include <atomic>
#include <new>

#include "common/base.hpp"

// What `#pragma omp parallel` becomes under g++. Called by name, it makes a clang build use torch's
// runtime too, and not a second pool of threads.
extern "C" void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);

namespace onednn_ops::cpu {

// Below this many multiply-adds or elements, waking other threads costs more than it saves.
inline constexpr double kSerialWork = 1 << 16;

// Threads claim tasks one at a time, which balances uneven ones. A task may throw only bad_alloc.
template <class Task>
void run_tasks(int threads, int64_t count, Task task) {
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  auto work = [&]() noexcept {
    try {
      for (int64_t index; (index = next.fetch_add(1, std::memory_order_relaxed)) < count;)
        task(index);
    } catch (const std::bad_alloc&) {
      failed = true;
    }
  };
  // One thread must stay clear of the runtime, which does not survive a fork. A smaller team than
  // torch's would make the runtime end threads and start them again.
  if (threads <= 1 || count <= 1)
    work();
  else
    GOMP_parallel([](void* data) { (*static_cast<decltype(work)*>(data))(); }, &work, threads, 0);
  if (failed) throw std::bad_alloc();
}

}  // namespace onednn_ops::cpu
