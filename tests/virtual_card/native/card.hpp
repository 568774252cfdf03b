// The card that this process sees, and the faults that it reports.
#pragma once
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>

#define VIRTUAL_CARD_API extern "C" [[gnu::visibility("default")]]

namespace card {

using std::uint16_t, std::uint32_t, std::uint64_t, std::uint8_t;

// A row of cards.py, which passes it in VIRTUAL_CARD_HARDWARE.
struct Hardware {
  int device_id, revision, ip_major, ip_minor, ip_revision;
  int slices, cores, engines_per_core, threads_per_engine, memory_gib, register_bytes;
  char iga_platform[16];

  bool is_xe2_or_later() const { return ip_major >= 20; }
};
const Hardware& hardware();

// Something that a real card would get wrong in silence, or that this one does not model.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Keeps the first fault for virtual_card_take_fault. No kernel runs until it has been taken.
void report(const std::string& fault);
bool has_fault();

std::string hex(uint64_t value);

template <class T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Bits `high` down to `low`, as Intel's manuals name a field.
constexpr uint32_t field(uint32_t word, int high, int low) {
  return word >> low & ((uint64_t{2} << (high - low)) - 1);
}

constexpr int32_t signed_field(uint32_t word, int high, int low) {
  return int32_t(word << (31 - high)) >> (31 - high + low);
}

}  // namespace card
