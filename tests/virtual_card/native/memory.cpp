#include "memory.hpp"

#include <map>
#include <vector>

namespace card {
namespace {

// The card has 48 address bits. The driver sometimes extends their sign, and sometimes not.
constexpr uint64_t kAddressMask = (uint64_t{1} << 48) - 1;

// Never destroyed, because the driver frees its buffers at exit.
auto& mappings = *new std::map<uint64_t, Span>;
auto& tensors = *new std::vector<Span>;

}  // namespace

void map(uint64_t address, uint64_t bytes, uint8_t* host) {
  mappings[address & kAddressMask] = {address & kAddressMask, bytes, host};
}

void unmap(uint64_t address) { mappings.erase(address & kAddressMask); }

Span span_of(uint64_t address, uint64_t bytes) {
  for (const Span& tensor : tensors)
    if (tensor.holds(address, bytes)) return tensor;
  if (auto after = mappings.upper_bound(address & kAddressMask); after != mappings.begin()) {
    Span mapping = std::prev(after)->second;
    mapping.address |= address & ~kAddressMask;
    if (mapping.holds(address, bytes)) return mapping;
  }
  std::string message = "an access of " + std::to_string(bytes) + " bytes at " + hex(address) +
                        " is outside the call's tensors:";
  for (const Span& tensor : tensors)
    message += " " + hex(tensor.address) + "+" + std::to_string(tensor.bytes);
  throw Fault(message);
}

// The host memory that kernels may touch from now on, as pairs of an address and a size.
VIRTUAL_CARD_API void virtual_card_set_tensors(const uint64_t* pairs, int count) {
  tensors.clear();
  for (int i = 0; i < count; ++i)
    tensors.push_back({pairs[2 * i], pairs[2 * i + 1], reinterpret_cast<uint8_t*>(pairs[2 * i])});
}

}  // namespace card
