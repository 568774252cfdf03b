// A work-group's local memory, which finds races whatever the order in which the threads ran.
//
// One thread's access comes before another's if a barrier lies between them: the first thread
// arrived at it after its access, and the second left it before its own. Each byte remembers its
// last write, and the last reads of two different threads.
#pragma once
#include <algorithm>
#include <vector>

#include "card.hpp"

namespace card {

struct Accessor {
  int thread;
  uint32_t arrivals, departures;
};

class LocalMemory {
 public:
  // What was never written reads as NaN in every float type.
  void reset(int bytes) {
    bytes_.assign(bytes, 0xff);
    for (auto* stamps : {&write_, &read_, &other_read_}) stamps->assign(bytes, 0);
  }

  uint8_t* at(uint64_t address, int count) {
    if (address + count > bytes_.size())
      throw Fault("an access at " + hex(address) + " is outside the " +
                  std::to_string(bytes_.size()) + " bytes of local memory");
    return &bytes_[address];
  }

  void note_read(uint32_t address, int count, Accessor by) {
    const Stamp own = stamp(by);
    const Stamp* __restrict const write = &write_[address];
    Stamp* __restrict const read = &read_[address];
    Stamp* __restrict const other = &other_read_[address];
    uint32_t races = 0;
    for (int i = 0; i < count; ++i) {
      races |= is_unordered(write[i], by);
      const Stamp earlier = (read[i] & kThread) == Stamp(by.thread) ? 0 : std::min(read[i], own);
      other[i] = std::max(other[i], earlier);
      read[i] = std::max(read[i], own);
    }
    if (races) fail("reads", "wrote", address);
  }

  // Threads may write the same value side by side.
  void note_write(uint32_t address, int count, const uint8_t* values, Accessor by) {
    const Stamp own = stamp(by);
    Stamp* __restrict const write = &write_[address];
    const uint8_t* const old = &bytes_[address];
    uint32_t races = 0;
    for (int i = 0; i < count; ++i) {
      races |= is_unordered(write[i], by) & (old[i] != values[i]);
      write[i] = std::max(write[i], own);
    }
    if (races) fail("writes", "wrote", address);
    check_reads(address, count, by);
  }

  void note_atomic(uint32_t address, int count, Accessor by) {
    for (uint32_t i = address; i < address + count; ++i) {
      if (!(write_[i] & kAtomic) && is_unordered(write_[i], by)) fail("updates", "wrote", address);
      write_[i] = std::max(write_[i], stamp(by) | kAtomic);
    }
    check_reads(address, count, by);
  }

 private:
  // The barrier that ends an access's stretch, counted from 1, above these fields.
  using Stamp = uint32_t;
  static constexpr Stamp kThread = 0x7f, kAtomic = 0x80;

  static Stamp stamp(Accessor by) { return (by.arrivals + 1) << 8 | by.thread; }

  static uint32_t is_unordered(Stamp earlier, Accessor by) {
    return (earlier >> 8 > by.departures) & ((earlier & kThread) != Stamp(by.thread));
  }

  void check_reads(uint32_t address, int count, Accessor by) const {
    const Stamp *const read = &read_[address], *const other = &other_read_[address];
    uint32_t races = 0;
    for (int i = 0; i < count; ++i) races |= is_unordered(read[i], by) | is_unordered(other[i], by);
    if (races) fail("writes", "read", address);
  }

  [[noreturn]] static void fail(const std::string& does, const char* did, uint32_t address) {
    throw Fault("a race in local memory: a thread " + does + " at " + hex(address) +
                " what another " + did + ", with no barrier between");
  }

  std::vector<uint8_t> bytes_;
  std::vector<Stamp> write_, read_, other_read_;
};

}  // namespace card
