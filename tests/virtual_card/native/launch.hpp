// Runs a kernel: one work-group after another, and within each one thread up to its next barrier.
#pragma once
#include "commands.hpp"

namespace card {

// Reports a fault, or else appends the launch's counts to the file in VIRTUAL_CARD_COUNTS.
void launch(const Dispatch&);

struct KernelInfo {
  std::string name = "(the driver's own)";
  uint32_t spill_bytes = 0;
};
// From kernels.cpp, which watches the driver make them.
KernelInfo kernel_at(uint64_t address);

}  // namespace card
