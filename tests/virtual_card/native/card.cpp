#include "card.hpp"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <utility>

namespace card {
namespace {

std::string& pending_fault = *new std::string;  // the driver still submits work at exit

// A program that never asks for its faults must not end well either.
[[gnu::destructor]] void fail_on_unseen_fault() {
  if (!has_fault()) return;
  std::fprintf(stderr, "virtual card: %s\n", pending_fault.c_str());
  std::fflush(nullptr);
  _exit(EXIT_FAILURE);
}

}  // namespace

const Hardware& hardware() {
  static const Hardware parsed = [] {
    Hardware h{};
    const char* const text = std::getenv("VIRTUAL_CARD_HARDWARE");
    if (!text || std::sscanf(text, "%d %d %d %d %d %d %d %d %d %d %d %15s", &h.device_id,
                             &h.revision, &h.ip_major, &h.ip_minor, &h.ip_revision, &h.slices,
                             &h.cores, &h.engines_per_core, &h.threads_per_engine, &h.memory_gib,
                             &h.register_bytes, h.iga_platform) != 12)
      throw Fault("no card is described: start this process with scripts/on-card");
    return h;
  }();
  return parsed;
}

void report(const std::string& fault) {
  if (!has_fault()) pending_fault = fault;
}

bool has_fault() { return !pending_fault.empty(); }

std::string hex(uint64_t value) {
  char text[24];
  std::snprintf(text, sizeof text, "%#lx", value);
  return text;
}

// Empty if there was none since the last call.
VIRTUAL_CARD_API const char* virtual_card_take_fault() {
  thread_local std::string taken;
  taken = std::exchange(pending_fault, {});
  return taken.c_str();
}

}  // namespace card
