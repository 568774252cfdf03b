// The card's address space: what the driver has mapped, and the host tensors of the current call.
#pragma once
#include "card.hpp"

namespace card {

void map(uint64_t address, uint64_t bytes, uint8_t* host);
void unmap(uint64_t address);

struct Span {
  uint64_t address = 0, bytes = 0;
  uint8_t* host = nullptr;

  bool holds(uint64_t first, uint64_t count) const {
    return first - address < bytes && count <= bytes - (first - address);
  }
  uint8_t* at(uint64_t inside) const { return host + (inside - address); }
};

// The driver's mapping or the tensor that holds all of those bytes. It throws if none does.
Span span_of(uint64_t address, uint64_t bytes);

inline uint8_t* host_address(uint64_t address, uint64_t bytes) {
  return span_of(address, bytes).at(address);
}

}  // namespace card
