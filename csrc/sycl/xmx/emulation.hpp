// intrinsics.hpp's instructions as plain sub-group code, for the CPU device. It is written from
// SPV_INTEL_2d_block_io, SPV_INTEL_subgroup_matrix_multiply_accumulate, their OpenCL twins and
// cl_intel_subgroup_local_block_io.
// Wherever those leave the behaviour undefined, the launch fails with the name of the rule.
// The operations stay out of line, because inlined they take minutes to compile.
#pragma once
#include <memory>
#include <stdexcept>
#include <string>
#include <sycl/sycl.hpp>

#include "common/formats.hpp"
#include "sycl/xmx/fragments.hpp"
#include "sycl/xmx/surface.hpp"

namespace onednn_ops::gpu::xmx {

class Emulation {
 public:
  template <class S>
  static auto properties() {
    namespace syclex = sycl::ext::oneapi::experimental;
    return syclex::properties{syclex::sub_group_size<S::kLanes>,
                              syclex::work_group_size<S::kWorkItems>};
  }

  template <class Launch>
  static void run(sycl::queue& queue, Launch launch) {
    const auto release = [&](Rule* rule) { sycl::free(rule, queue); };
    const std::unique_ptr<Rule, decltype(release)> broken(sycl::malloc_shared<Rule>(1, queue),
                                                          release);
    if (!broken) throw std::bad_alloc();
    *broken = kNone;
    launch(Emulation(broken.get()));
    queue.wait_and_throw();
    if (*broken != kNone)
      throw std::logic_error(std::string("an XMX kernel broke the rule that ") + kRules[*broken]);
  }

  template <int32_t Type, class A>
  [[gnu::noinline]] Sums multiply_add(A a, Pairs b, Sums c) const {
    constexpr int kPerLane = sizeof(A) / sizeof(Halves);
    if (!holds(has_lanes(kFragmentDepth / kPerLane), kLanes)) return c;
    const auto part = [](uint32_t bits, int index) {
      return widen(Element<Type>{uint16_t(bits >> 16 * index)});
    };
#pragma nounroll
    for (int k = 0; k < kFragmentDepth; ++k) {
      const float from_b = part(b[k / 2], k % 2);
#pragma unroll
      for (int row = 0; row < kFragmentRows; ++row)
        c[row] +=
            part(sycl::group_broadcast(lanes(), int{a[row]}, k / kPerLane), k % kPerLane) * from_b;
    }
    return c;
  }

  template <int32_t Type, class A>
  [[gnu::noinline]] IntegerSums multiply_add(A a, Pairs b, IntegerSums c) const {
    static_assert(Type == kInt8);
    constexpr int kDepth = 2 * kFragmentDepth, kPerLane = sizeof(A) / kFragmentRows;
    if (!holds(has_lanes(kDepth / kPerLane), kLanes)) return c;
    const auto part = [](uint32_t bits, int index) { return int8_t(bits >> 8 * index); };
#pragma nounroll
    for (int k = 0; k < kDepth; ++k) {
      const int from_b = part(b[k / 4], k % 4);
#pragma unroll
      for (int row = 0; row < kFragmentRows; ++row) {
        const int word = sycl::group_broadcast(lanes(), int{a[row]}, k / kPerLane);
        c[row] = uint32_t(c[row]) + part(word, k % kPerLane) * from_b;
      }
    }
    return c;
  }

  template <int32_t Type>
  uint16_t round(float value) const {
    Element<Type> rounded;
    narrow(value, rounded);
    return rounded.bits;
  }

  // It reads the byte, so that the sanitizer sees one that does not exist.
  void prefetch(const char* byte) const { (void)*static_cast<const volatile char*>(byte); }

  template <int Fragments>
  [[gnu::noinline]] void load(Surface s, Coordinate at, Halves (&to)[2][Fragments]) const {
    static_assert(is_block_height(8 * Fragments));
    if (!allowed(s, at, 2)) return;
#pragma nounroll
    for (int i = 0; i < 2 * 8 * Fragments; ++i) {
      const int block = i / (8 * Fragments), row = i % (8 * Fragments);
      to[block][row / 8][row % 8] = read<uint16_t>(s, at.y + row, at.x + 16 * block + lane());
    }
  }

  template <int Blocks>
  [[gnu::noinline]] void load_paired(Surface s, Coordinate at, Pairs (&to)[Blocks][2]) const {
    static_assert(Blocks == 1 || Blocks == 2);
    if (!allowed(s, at, 2)) return;
#pragma nounroll
    for (int i = 0; i < 16 * Blocks; ++i) {
      const int row = at.y + i % 16 * 2, col = at.x + i / 16 * 16 + lane();
      to[i / 16][i % 16 / 8][i % 8] =
          read<uint16_t>(s, row, col) | uint32_t{read<uint16_t>(s, row + 1, col)} << 16;
    }
  }

  [[gnu::noinline]] void load_transposed(Surface s, Coordinate at, Pairs& to) const {
    if (!allowed(s, at, 4)) return;
#pragma nounroll
    for (int i = 0; i < 8; ++i) to[i] = read<uint32_t>(s, at.y + lane(), at.x + i);
  }

  template <int Rows>
  void prefetch(Surface s, Coordinate at) const {
    static_assert(is_block_height(Rows));
    allowed(s, at, 2);
  }

  [[gnu::noinline]] void store(Surface s, Coordinate at, Halves from) const {
    if (!allowed(s, at, 2)) return;
#pragma nounroll
    for (int i = 0; i < 8; ++i)
      if (uint16_t* to = find<uint16_t>(s, at.y + i, at.x + lane())) *to = from[i];
  }

  [[gnu::noinline]] void load_local(const void* local, Halves (&to)[2][4]) const {
    if (!allowed_locally(local, 16)) return;
    using Half = short __attribute__((may_alias));
#pragma nounroll
    for (int i = 0; i < 64; ++i)
      to[i / 32][i / 8 % 4][i % 8] = static_cast<const Half*>(local)[16 * i + lane()];
  }

  template <class T>
  [[gnu::noinline]] T load_fragment(const uint32_t* local) const {
    using Scalar __attribute__((may_alias)) = std::remove_reference_t<decltype(T{}[0])>;
    T values = {};
    if (allowed_locally(local, 16))
      for (int i = 0; i < 8; ++i)
        values[i] = reinterpret_cast<const Scalar*>(local)[16 * i + lane()];
    return values;
  }

  [[gnu::noinline]] Pairs load_local(const uint32_t* local) const {
    Pairs values = {};
    if (allowed_locally(local, 8))
      for (int i = 0; i < 8; ++i) values[i] = local[8 * i + lane()];
    return values;
  }

  void load_local(const uint32_t* local, int ahead, int apart, Pairs& first, Pairs& second) const {
    first = load_local(local + ahead);
    second = load_local(local + ahead + apart);
  }

  template <int Lanes = 8>
  [[gnu::noinline]] void store_local(uint32_t* local, Pairs from) const {
    if (allowed_locally(local, Lanes))
      for (int i = 0; i < 8; ++i) local[Lanes * i + lane()] = from[i];
  }

  struct LocalCursor {
    const uint32_t* at;
    int apart;
  };
  LocalCursor local_cursor(const uint32_t* local, int apart) const { return {local, apart}; }
  void move(LocalCursor& cursor, int words) const { cursor.at += words; }
  template <int Which>
  Pairs load_local(LocalCursor cursor) const {
    return load_local(cursor.at + Which * cursor.apart);
  }

  [[gnu::noinline]] Cursor cursor(uint32_t low, uint32_t high) const {
    holds(has_lanes(8), kLanes);
    return {low, high};
  }

  template <class T>
  [[gnu::noinline]] T load_next(Cursor& at, uint32_t bytes) const {
    holds(uniform(bytes), kUniform);
    at.x += bytes;
    T values;
    for (int i = 0; i < int{sizeof(T) / sizeof(Words)}; ++i)
      reinterpret_cast<Words*>(&values)[i] =
          reinterpret_cast<const __attribute__((opencl_global)) Words*>(both(at.y, at.x))[i];
    return values;
  }

  Pairs interleave(Words low, Words high) const {
    holds(has_lanes(8), kLanes);
    return bit_cast<Pairs>(__builtin_shufflevector(bit_cast<Halves>(low), bit_cast<Halves>(high), 0,
                                                   8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7,
                                                   15));
  }

  // The whole barrier is at the first half, so that an access which comes after it can race.
  void release() const {
    sycl::group_barrier(sycl::ext::oneapi::this_work_item::get_work_group<1>());
  }
  void acquire() const {}

  // No result depends on these.
  void keep_order() const {}
  void arrive() const {}
  void wait() const {}

 private:
  enum Rule { kNone, kLanes, kUniform, kBase, kWidth, kHeight, kPitch, kColumn, kLocalAlignment };
  static constexpr const char* kRules[] = {
      "",
      "the sub-group is full, and of the instruction's size",
      "the region and coordinate are the same in every lane",
      "the base is aligned to 64 bytes",
      "the width is 64 to 2^24 bytes, and a multiple of 4",
      "the height is 1 to 2^24",
      "the pitch is at least the width, below 2^24, and a multiple of 16 bytes",
      "the first column lies at a multiple of 4 bytes",
      "a block in local memory is aligned to 16 bytes"};

  explicit Emulation(Rule* broken) : broken_(broken) {}

  static constexpr bool is_block_height(int rows) { return rows <= 32 && is_power_of_two(rows); }
  static sycl::sub_group lanes() { return sycl::ext::oneapi::this_work_item::get_sub_group(); }
  static int lane() { return lanes().get_local_linear_id(); }
  static bool has_lanes(unsigned count) {
    return lanes().get_max_local_range()[0] == count && lanes().get_local_range()[0] == count;
  }
  static bool uniform(uint64_t value) {
    return sycl::all_of_group(lanes(), value == sycl::group_broadcast(lanes(), value));
  }
  static uint64_t both(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

  bool holds(bool condition, Rule rule) const {
    if (!condition) *broken_ = rule;
    return condition;
  }

  [[gnu::noinline]] bool allowed(Surface s, Coordinate at, int element_bytes) const {
    constexpr int kMost = 1 << 24;
    const auto base = reinterpret_cast<std::uintptr_t>(s.base);
    const bool same = uniform(base) && uniform(both(s.width, s.height)) && uniform(s.pitch) &&
                      uniform(both(at.x, at.y));
    return holds(has_lanes(16), kLanes) && holds(same, kUniform) && holds(base % 64 == 0, kBase) &&
           holds(s.width >= 64 && s.width <= kMost && s.width % 4 == 0, kWidth) &&
           holds(s.height >= 1 && s.height <= kMost, kHeight) &&
           holds(s.pitch >= s.width && s.pitch < kMost && s.pitch % 16 == 0, kPitch) &&
           holds(int64_t{at.x} * element_bytes % 4 == 0, kColumn);
  }

  bool allowed_locally(const void* local, unsigned count) const {
    const auto address = reinterpret_cast<std::uintptr_t>(local);
    return holds(has_lanes(count), kLanes) && holds(uniform(address), kUniform) &&
           holds(address % 16 == 0, kLocalAlignment);
  }

  template <class T>
  static T* find(Surface s, int row, int col) {
    if (row < 0 || row >= s.height || col < 0 || col >= s.width / int{sizeof(T)}) return nullptr;
    return reinterpret_cast<T*>(static_cast<char*>(s.base) + int64_t{row} * s.pitch) + col;
  }

  template <class T>
  static T read(Surface s, int row, int col) {
    const T* element = find<T>(s, row, col);
    return element ? *element : 0;
  }

  Rule* broken_;
};

}  // namespace onednn_ops::gpu::xmx
