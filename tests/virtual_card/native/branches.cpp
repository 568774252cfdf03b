#include "branches.hpp"

namespace card {
namespace {

// Threads take turns only at barriers, so one that polls memory for another would never end.
constexpr uint32_t kMaxIdleLoops = 1 << 24;

void jump(Thread& thread, int to) {
  if (to < thread.next && ++thread.idle_loops > kMaxIdleLoops)
    throw Fault("a deadlock: a thread loops for ever, without a store or a barrier");
  thread.next = to;
}

void park(Thread& thread, uint32_t lanes, int at) {
  if (!lanes) return;
  thread.parked |= lanes;
  thread.set_active(thread.active & ~lanes);
  for (int l = 0; l < kMaxLanes; ++l)
    thread.parked_at[l] = lanes >> l & 1 ? at : thread.parked_at[l];
}

void resume(Thread& thread, int at) {
  if (!thread.parked) return;
  uint32_t lanes = 0;
  for (int l = 0; l < kMaxLanes; ++l) lanes |= uint32_t(thread.parked_at[l] == at) << l;
  lanes &= thread.parked;
  thread.parked &= ~lanes;
  thread.set_active(thread.active | lanes);
}

// With one lane, a branch takes all or none.
uint32_t taken_lanes(const Thread& thread, const Instruction& in) {
  const uint32_t chosen = thread.predicate(in);
  return thread.active & (in.lanes == 1 ? -chosen : chosen << in.first_lane);
}

void execute_jmpi(Thread& thread, const Instruction& in) {
  if (thread.predicate(in) & 1) jump(thread, in.join);
}

// The offset is in bytes. Before Xe-HPC it counts from the next instruction.
void execute_jmpi_by_register(Thread& thread, const Instruction& in) {
  if (!(thread.predicate(in) & 1)) return;
  const std::vector<Instruction>& code = thread.group->program.instructions;
  const int origin = thread.group->register_bytes == 64 ? in.address : code[thread.next].address;
  const int address = origin + load<int32_t>(thread.registers + in.sources[0].at);
  const auto is_before = [&](const Instruction& other) { return other.address < address; };
  const auto found = std::partition_point(code.begin(), code.end(), is_before);
  if (found == code.end() || found->address != address)
    throw Fault("a jump leads to no instruction");
  jump(thread, found - code.begin());
}

// Its join is the start of the else part, or the endif.
void execute_if(Thread& thread, const Instruction& in) {
  const uint32_t taken = taken_lanes(thread, in);
  taken ? park(thread, thread.active & ~taken, in.join) : jump(thread, in.join);
}

void execute_else(Thread& thread, const Instruction& in) {
  park(thread, thread.active, in.join);
  resume(thread, thread.next);
  if (!thread.active) jump(thread, in.join);
}

void execute_goto(Thread& thread, const Instruction& in) {
  const uint32_t taken = taken_lanes(thread, in);
  if (in.target >= thread.next) {
    park(thread, taken, in.target);
    if (!thread.active) jump(thread, in.join);
  } else if (taken) {
    park(thread, thread.active & ~taken, thread.next);
    jump(thread, in.target);
  }
}

void execute_join(Thread& thread, const Instruction& in) {
  resume(thread, thread.next - 1);
  if (!thread.active) jump(thread, in.join);
}

}  // namespace

Execute branch_named(std::string_view name, bool has_label) {
  if (name == "jmpi") return has_label ? execute_jmpi : execute_jmpi_by_register;
  if (name == "if") return execute_if;
  if (name == "else") return execute_else;
  if (name == "goto") return execute_goto;
  return name == "join" || name == "endif" ? execute_join : nullptr;
}

void execute_nothing(Thread&, const Instruction&) {}

void execute_barrier_wait(Thread& thread, const Instruction& in) {
  if (!thread.predicate(in)) return;
  const Operand& named = in.sources[0];
  const int id = named.is_null()      ? 0
                 : named.is_immediate ? named.immediate
                                      : thread.registers[named.at];
  if (thread.group->barriers.has_passed(id % kBarriers, thread.barriers)) {
    thread.barriers.departures = thread.barriers.arrivals;
    thread.idle_loops = 0;
  } else {
    thread.wait();
  }
}

void execute_unknown(Thread&, const Instruction&) { throw Fault("unknown instruction"); }

}  // namespace card
