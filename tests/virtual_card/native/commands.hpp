// Runs a batch of commands as far as compute needs: jumps, the writes that signal events, and
// kernel launches. The layouts are those of shared/source/generated in intel/compute-runtime.
#pragma once
#include "card.hpp"

namespace card {

// A kernel launch, from a COMPUTE_WALKER command.
struct Dispatch {
  uint64_t code;            // the address of the first instruction
  uint64_t general_state;   // what surface 255 counts from
  uint64_t surface_states;  // what the binding table and its entries count from
  uint32_t binding_table;
  uint32_t indirect_data;       // the arguments' offset in the general state
  const uint32_t* inline_data;  // their first 32 bytes, or null
  uint32_t groups[3];
  int local_size[3];
  const int* walk_order;  // the dimensions of a work-group, fastest first
  uint32_t local_ids;     // a bit for each dimension whose ids the hardware makes
  int threads, simd;      // in a work-group; lanes in a thread
  uint32_t last_thread_mask;
  int local_memory_bytes;
};

// The state of one queue, which lasts from batch to batch.
class CommandStreamer {
 public:
  void run(uint64_t batch);

 private:
  void run_graphics_command(const uint32_t* command);
  void walk(const uint32_t* walker);

  uint64_t general_state_ = 0, surface_states_ = 0, instructions_ = 0;
};

}  // namespace card
