// Control flow. Lanes that leave the path are parked at the instruction where they go on, as
// GOTO.md in IGC's documentation/visa describes.
#pragma once
#include <string_view>

#include "thread.hpp"

namespace card {

using Execute = decltype(Instruction::execute);

// Null for any other name.
Execute branch_named(std::string_view name, bool has_label);

void execute_nothing(Thread&, const Instruction&);
void execute_barrier_wait(Thread&, const Instruction&);
void execute_unknown(Thread&, const Instruction&);

}  // namespace card
