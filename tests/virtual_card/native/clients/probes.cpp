// Small kernels for the card's own tests. Most commit one fault, if they are told to.
#include "sycl/gemm/xe/blocks.hpp"
#include "sycl/local_memory.hpp"

namespace {

using namespace onednn_ops;
using namespace onednn_ops::gpu;
namespace isa = xmx::isa;

constexpr int kLanes = 16, kItems = 2 * kLanes, kResults = 32;

// One work-group of two sub-groups.
template <class Body>
void launch(sycl::queue* queue, Body body) {
  queue->parallel_for(sycl::nd_range<1>{kItems, kItems},
                      [=](sycl::nd_item<1> item) [[sycl::reqd_sub_group_size(kLanes)]] {
                        body(item, int(item.get_local_id(0)));
                      });
}

// The host computes the same, as the reference.
void arithmetic(uint64_t x, uint64_t y, uint64_t* out) {
  const uint32_t a = x, b = y;
  const int32_t i = a, j = b;
  const float f = bit_cast<float>(a), g = bit_cast<float>(b),
              h = bit_cast<float>(uint32_t(x >> 32));
  const auto bits = [](float value) { return value != value ? 0u : bit_cast<uint32_t>(value); };
  const uint64_t results[kResults] = {
      x + y,
      x - y,
      x * y,
      x / (y | 1),
      x << (y & 63),
      uint64_t(int64_t(x) >> (y & 63)),
      uint64_t(x < y) + 2 * (int64_t(x) < int64_t(y)) + 4 * (a < b) + 8 * (i < j),
      uint64_t{a} * b,
      uint64_t(int64_t{i} * j),
      a % (b | 1),
      uint32_t((i >> 1) / (j | 1)),
      (a & b) ^ (~a | uint32_t(x >> 32)),
      sycl::rotate(a, b),
      sycl::popcount(a) + 64 * sycl::clz(a) + 4096 * sycl::ctz(b),
      uint32_t(sycl::add_sat(i, j)),
      sycl::sub_sat(uint16_t(a), uint16_t(b)),
      uint32_t(sycl::min(i, j)) ^ sycl::max(a, b),
      uint32_t(int8_t(a) * int16_t(b)),
      uint32_t(sycl::rhadd(i, j)),
      bits(f + g),
      bits(f * g),
      bits(f / g),
      bits(sycl::sqrt(f)),
      bits(sycl::fma(f, g, h)),
      bits(sycl::fmax(f, g) + 0),
      bits(sycl::rint(f)) ^ uint64_t{bits(sycl::floor(g))} << 32,
      bits(float(i)) ^ uint64_t{bits(float(b))} << 32,
      bits(float(int64_t(x))),
      sycl::fabs(f) < 0x1p31f ? uint32_t(int32_t(f)) : 0,
      bits(float(_Float16(f))),
      bits(float(bit_cast<_Float16>(uint16_t(a)))),
      uint64_t(f < g) + 2 * (f == g) + 4 * (f != g) + 8 * (f >= g),
  };
  for (int k = 0; k < kResults; ++k) out[k] = results[k];
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void compute(sycl::queue* queue, const uint64_t* pairs, uint64_t* got, uint64_t* want, int count) {
  queue->parallel_for(sycl::nd_range<1>(count, kItems), [=](sycl::nd_item<1> item) {
    const size_t i = item.get_global_id(0);
    arithmetic(pairs[2 * i], pairs[2 * i + 1], got + kResults * i);
  });
  for (int i = 0; i < count; ++i) arithmetic(pairs[2 * i], pairs[2 * i + 1], want + kResults * i);
}

// The card has no clock.
void read_the_clock(sycl::queue* queue, int* out) {
  launch(queue, [=](sycl::nd_item<1>, int id) {
    int ticks = 0;
#ifdef __SYCL_DEVICE_ONLY__
    asm volatile("mov (M1_NM, 1) %0(0,0)<1> %%tsc(0,0)<0;1,0>\n" : "=rw"(ticks));
#endif
    out[id] = ticks;
  });
}

void copy(sycl::queue* queue, const int* from, int* to, int from_step, int to_step) {
  launch(queue, [=](sycl::nd_item<1>, int id) { to[id * to_step] = from[id * from_step]; });
}

void load_block(sycl::queue* queue, char* base, int* out, int width, int height, int pitch,
                int column) {
  launch(queue, [=](sycl::nd_item<1>, int id) {
    xmx::Halves block[2];
    onednn_ops::gpu::xe::BlockCursor<16, 16, 8, 2>({base, width, height, pitch}, column, 0)
        .load<0, 0>(block);
    out[id] = block[0][0] + block[1][7];
  });
}

// Each work-item passes a value to the one that is `distance` further on, twice. The bits of
// `barriers` are the one after the first write, and the one after the first read.
void exchange(sycl::queue* queue, int* out, int barriers, int distance, int limit) {
  launch(queue, [=](sycl::nd_item<1> item, int id) {
    volatile int* const shared = local_memory<int[kItems]>(item);
    shared[id] = id;
    if (barriers & 1) isa::barrier();
    const int first = shared[(id + distance) % limit];
    if (barriers & 2) isa::barrier();
    shared[id] = first + 100;
    isa::barrier();
    out[id] = shared[(id + distance) % kItems];
  });
}

// Both sub-groups write the same places.
void overwrite(sycl::queue* queue, int* out, int difference) {
  launch(queue, [=](sycl::nd_item<1> item, int id) {
    volatile int* const shared = local_memory<int[kLanes]>(item);
    shared[id % kLanes] = id / kLanes * difference;
    isa::barrier();
    out[id] = shared[0];
  });
}

// A write after the arrival is not ordered by that barrier.
void exchange_at_a_split_barrier(sycl::queue* queue, int* out, int arrives_first) {
  launch(queue, [=](sycl::nd_item<1> item, int id) {
    volatile int* const shared = local_memory<int[kItems]>(item);
    if (!arrives_first) shared[id] = id;
    isa::release();
    if (arrives_first) shared[id] = id;
    isa::acquire();
    out[id] = shared[id ^ kLanes];
  });
}

void skip_a_barrier(sycl::queue* queue, int* out, int first_to_skip) {
  launch(queue, [=](sycl::nd_item<1>, int id) {
    if (id < first_to_skip) isa::barrier();
    out[id] = id;
  });
}

void poll(sycl::queue* queue, volatile int* flag) {
  launch(queue, [=](sycl::nd_item<1>, int) {
    while (!*flag) continue;
  });
}
}
#pragma GCC visibility pop
