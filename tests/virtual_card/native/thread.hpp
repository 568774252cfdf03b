// A hardware thread, which runs one sub-group, and the work-group that it shares with others.
#pragma once
#include <deque>
#include <vector>

#include "barriers.hpp"
#include "commands.hpp"
#include "instruction.hpp"
#include "local_memory.hpp"
#include "memory.hpp"

namespace card {

struct Counts {
  uint64_t instructions = 0, dpas = 0, messages = 0, block_messages = 0, scratch_messages = 0;
  // Of global memory. A line counts once for each message that touches it.
  uint64_t bytes_read = 0, bytes_written = 0, lines_read = 0, lines_written = 0;
  uint64_t lines_prefetched = 0;
};

struct WorkGroup {
  const Dispatch& dispatch;
  const Program& program;
  const int register_bytes;
  const bool counts_lines;  // which takes time
  // oneDNN's kernels rely on more than the specifications grant: 2D surfaces under 64 bytes wide,
  // and prefetches past a buffer's end. They may also address a small buffer by offsets.
  const bool is_lenient;
  Counts counts;
  LocalMemory local_memory;
  Barriers barriers;
  Span recent;  // most accesses go where the one before them went

  uint8_t* global(uint64_t address, uint64_t bytes) {
    if (!recent.holds(address, bytes)) recent = span_of(address, bytes);
    return recent.at(address);
  }
};

struct Thread {
  enum State { kRunning, kWaiting, kEnded };

  alignas(64) uint8_t registers[kRegisterBytes];
  // An accumulator's lanes are wider than their type, which mul and mach rely on.
  int64_t wide_accumulators[(kFlags - kAccumulators) / 4 + kMaxLanes];
  WorkGroup* group;
  int index, next;  // in the work-group; of the next instruction
  State state;
  uint32_t active, parked;  // lanes
  int parked_at[kMaxLanes];
  uint32_t idle_loops;  // backward jumps since the last store or barrier
  BarrierProgress barriers;
  std::vector<uint8_t> scratch;  // spills and private arrays
  // Xe-HPG's threads run in pairs, and each gives half of a's rows to a dpasw.
  Thread* partner;
  using HalfOfRows = std::array<uint8_t, 128>;
  std::deque<HalfOfRows> partners_rows;
  bool has_shared_rows;

  // Gives the other threads their turns, and then tries the instruction again.
  void wait() {
    state = kWaiting;
    --next;
    --group->counts.instructions;
  }

  // A bit for each of the instruction's lanes.
  uint32_t predicate(const Instruction& in) const {
    if (in.predicate < 0) return in.all_lanes;
    uint64_t flags = load<uint64_t>(registers + kFlags + in.predicate / 8);
    if (in.is_vertical) flags = in.needs_all ? flags & flags >> 32 : flags | flags >> 32;
    uint32_t chosen = flags >> in.first_lane;
    if (const int size = in.predicate_group) {
      const uint64_t full = (uint64_t{1} << size) - 1;
      uint64_t answers = 0;
      for (int first = 0; first < kMaxLanes; first += size) {
        const uint64_t part = flags >> first & full;
        if (in.needs_all ? part == full : part != 0) answers |= full << first;
      }
      chosen = answers >> in.first_lane;
    }
    return (in.inverts_predicate ? ~chosen : chosen) & in.all_lanes;
  }

  uint32_t unmasked(const Instruction& in) const {
    return in.ignores_mask ? in.all_lanes : active >> in.first_lane & in.all_lanes;
  }

  uint32_t enabled(const Instruction& in) const { return unmasked(in) & predicate(in); }

  void set_active(uint32_t lanes) {
    active = lanes;
    store(registers + kChannelEnable, lanes);
  }

  Accessor accessor() const { return {index, barriers.arrivals, barriers.departures}; }
};

// Gives the host's floating-point unit the rounding and the subnormal mode of the thread's cr0.
void apply_float_mode(const Thread&);

}  // namespace card
