// A send instruction's message to the load/store unit. Its descriptors' fields are those of
// MessageDescriptor in nGEN (oneDNN's ngen_core.hpp).
#pragma once
#include "thread.hpp"

namespace card {

inline constexpr int kLineBytes = 64;

struct Message {
  enum Operation {
    kLoad = 0,
    kLoadQuad = 2,
    kLoadBlock = 3,
    kStore = 4,
    kStoreQuad = 6,
    kStoreBlock = 7,
    kFirstAtomic = 0x08,
    kLastAtomic = 0x1a,
    kFence = 0x1f,
  };
  enum AddressModel { kFlat, kBindless, kSurfaceState, kBindingTable };

  uint32_t descriptor, extended;
  uint32_t enabled;
  const uint8_t *addresses, *data;
  int data_bytes;
  uint8_t* result;  // null for a prefetch

  // A quad has a mask of four components. Where those are the first few, it is a plain vector.
  bool is_quad() const {
    return field(descriptor, 5, 0) == kLoadQuad || field(descriptor, 5, 0) == kStoreQuad;
  }
  int operation() const { return field(descriptor, 5, 0) - (is_quad() ? kLoadQuad : 0); }
  int address_bytes() const { return 1 << field(descriptor, 8, 7); }
  // Sizes 4 and 5 are a byte and two bytes in memory, but a word in a register.
  int element_bytes() const { return 1 << field(descriptor, 10, 9); }
  int slot_bytes() const { return field(descriptor, 11, 11) ? 4 : element_bytes(); }
  int vector_length() const {
    if (const uint32_t mask = field(descriptor, 15, 12); is_quad()) {
      if (mask & (mask + 1)) throw Fault("unknown instruction");
      return __builtin_popcount(mask);
    }
    constexpr int kLengths[] = {1, 2, 3, 4, 8, 16, 32, 64};
    return kLengths[field(descriptor, 14, 12)];
  }
  bool is_transposed() const { return field(descriptor, 15, 15) && !is_quad(); }
  int result_registers() const { return field(descriptor, 24, 20); }
  int payload_registers() const { return field(descriptor, 28, 25); }
  int address_model() const { return field(descriptor, 30, 29); }
};

inline void count_global(Counts& counts, const Message& message, int bytes, int lines) {
  const bool loads = message.operation() < Message::kStore;
  if (loads && !message.result) return void(counts.lines_prefetched += lines);
  (loads ? counts.bytes_read : counts.bytes_written) += bytes;
  (loads ? counts.lines_read : counts.lines_written) += lines;
}

void access_block(Thread&, const Message&);

}  // namespace card
