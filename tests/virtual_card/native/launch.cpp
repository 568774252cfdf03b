#include "launch.hpp"

#include <immintrin.h>

#include <fstream>
#include <sstream>

#include "thread.hpp"

namespace card {
namespace {

// Fills in what the hardware gives a new thread. Other registers hold NaN, or -1.
void start(Thread& thread, WorkGroup& group, int index, const uint32_t (&id)[3]) {
  const Dispatch& dispatch = group.dispatch;
  uint8_t* const registers = thread.registers;
  std::memset(registers, 0xff, kFlags);
  std::memset(registers + kFlags, 0, kNull - kFlags);
  thread.group = &group;
  thread.index = index;
  thread.next = thread.parked = thread.idle_loops = 0;
  thread.state = Thread::kRunning;
  thread.barriers = {};
  thread.scratch.clear();
  thread.partners_rows.clear();
  thread.has_shared_rows = false;
  const uint32_t lanes = (uint64_t{1} << dispatch.simd) - 1;
  thread.set_active(index == dispatch.threads - 1 ? lanes & dispatch.last_thread_mask : lanes);

  // sr0 says where the thread runs, which picks its private memory.
  store<uint32_t>(registers + kState, field(index, 2, 0) | field(index, 4, 3) << 4 |
                                          index >> 5 << (group.register_bytes == 32 ? 7 : 8));
  store(registers + kDispatchMask, thread.active);

  const uint32_t r0[16] = {dispatch.indirect_data,
                           id[0],
                           uint32_t(index | dispatch.threads << 24),
                           0,
                           0,
                           0,
                           id[1],
                           id[2]};
  std::memcpy(registers, r0, group.register_bytes);
  uint8_t* payload = registers + group.register_bytes;
  for (int d = 0; d < 3; ++d) {
    if (!(dispatch.local_ids >> d & 1)) continue;
    int faster = 1;
    for (const int* other = dispatch.walk_order; *other != d; ++other)
      faster *= dispatch.local_size[*other];
    for (int l = 0; l < dispatch.simd; ++l)
      store<uint16_t>(payload + 2 * l,
                      (index * dispatch.simd + l) / faster % dispatch.local_size[d]);
    payload += std::max(group.register_bytes, 2 * dispatch.simd);
  }
  if (dispatch.inline_data) std::memcpy(payload, dispatch.inline_data, 32);
}

std::string place(const Thread& thread, int index) {
  return ", in thread " + std::to_string(thread.index) + " at instruction " +
         std::to_string(index) + ": " + thread.group->program.text[index];
}

// Runs until the thread ends or waits for another.
void advance(Thread& thread) {
  const Instruction* const code = thread.group->program.instructions.data();
  uint64_t executed = 0;
  apply_float_mode(thread);
  try {
    for (thread.state = Thread::kRunning; thread.state == Thread::kRunning; ++executed) {
      const Instruction& in = code[thread.next++];
      in.execute(thread, in);
    }
  } catch (const Fault& fault) {
    throw Fault(fault.what() + place(thread, thread.next - 1));
  }
  thread.group->counts.instructions += executed;
}

void run_group(WorkGroup& group, std::vector<Thread>& threads) {
  for (uint64_t before = -1; before != group.counts.instructions;) {
    before = group.counts.instructions;
    for (Thread& thread : threads)
      if (thread.state != Thread::kEnded) advance(thread);
  }
  for (const Thread& thread : threads)
    if (thread.state != Thread::kEnded)
      throw Fault("a deadlock: not all threads reach a barrier" + place(thread, thread.next));
}

void run_groups(WorkGroup& group) {
  const Dispatch& dispatch = group.dispatch;
  static auto& threads = *new std::vector<Thread>;
  threads.resize(dispatch.threads);
  for (int i = 0; i < dispatch.threads; ++i)
    threads[i].partner = (i ^ 1) < dispatch.threads ? &threads[i ^ 1] : nullptr;
  uint32_t id[3];
  for (id[2] = 0; id[2] < dispatch.groups[2]; ++id[2])
    for (id[1] = 0; id[1] < dispatch.groups[1]; ++id[1])
      for (id[0] = 0; id[0] < dispatch.groups[0]; ++id[0]) {
        group.local_memory.reset(dispatch.local_memory_bytes);
        group.barriers = {};
        for (int i = 0; i < dispatch.threads; ++i) start(threads[i], group, i, id);
        run_group(group, threads);
      }
}

void record(const char* path, const KernelInfo& kernel, const Counts& counts) {
  std::ostringstream line;
  line << R"({"kernel": ")" << kernel.name << '"';
#define CARD_FIELD(owner, name) line << ", \"" #name "\": " << owner.name
  CARD_FIELD(counts, instructions);
  CARD_FIELD(counts, dpas);
  CARD_FIELD(counts, messages);
  CARD_FIELD(counts, block_messages);
  CARD_FIELD(counts, scratch_messages);
  CARD_FIELD(counts, bytes_read);
  CARD_FIELD(counts, bytes_written);
  CARD_FIELD(counts, lines_read);
  CARD_FIELD(counts, lines_written);
  CARD_FIELD(counts, lines_prefetched);
  CARD_FIELD(kernel, spill_bytes);
  line << "}\n";
  if (!(std::ofstream(path, std::ios::app) << line.str() << std::flush))
    throw Fault(std::string("the counts cannot be written to ") + path);
}

}  // namespace

void apply_float_mode(const Thread& thread) {
  constexpr uint32_t kRounding[] = {_MM_ROUND_NEAREST, _MM_ROUND_UP, _MM_ROUND_DOWN,
                                    _MM_ROUND_TOWARD_ZERO};
  const uint32_t control = load<uint32_t>(thread.registers + kControl);
  const bool keeps_subnormals = field(control, 7, 7);
  _mm_setcsr(_MM_MASK_MASK | kRounding[field(control, 5, 4)] |
             (keeps_subnormals ? 0 : _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON));
}

void launch(const Dispatch& dispatch) {
  if (has_fault()) return;
  const char* const counts_file = std::getenv("VIRTUAL_CARD_COUNTS");
  const bool is_lenient = std::getenv("VIRTUAL_CARD_LENIENT");
  const uint32_t host_mode = _mm_getcsr();
  try {
    WorkGroup group{dispatch, program_at(dispatch.code), hardware().register_bytes,
                    counts_file != nullptr, is_lenient};
    run_groups(group);
    if (counts_file) record(counts_file, kernel_at(dispatch.code), group.counts);
  } catch (const Fault& fault) {
    report(fault.what() + ("\nin the kernel " + kernel_at(dispatch.code).name));
  }
  _mm_setcsr(host_mode);
}

}  // namespace card
