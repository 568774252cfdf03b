#include "commands.hpp"

#include <vector>

#include "launch.hpp"
#include "memory.hpp"

namespace card {
namespace {

enum CommandType { kMemoryInterface = 0, kBlitter = 2, kGraphics = 3 };
enum MemoryInterfaceOpcode {
  kBatchBufferEnd = 0x0a,
  kStoreDataImmediate = 0x20,
  kStoreRegisterMemory = 0x24,
  kFlushDword = 0x26,
  kBatchBufferStart = 0x31,
};
enum GraphicsOpcode { kStateBaseAddress = 0x6101, kComputeWalker = 0x7208, kPipeControl = 0x7a00 };
enum PostSync { kWriteImmediate = 1, kWriteTimestamp = 3 };

uint64_t address_at(const uint32_t* words, uint64_t alignment = 4) {
  return load<uint64_t>(words) & -alignment;
}

void write(uint64_t address, const void* from, int bytes) {
  std::memcpy(host_address(address, bytes), from, bytes);
}

// The driver takes a timestamp of 1 for "not yet".
void write_timestamp(uint64_t address, int bytes) {
  static uint64_t ticks = 16;
  ticks += 16;
  write(address, &ticks, bytes);
}

int length_in_words(uint32_t header) {
  const uint32_t type = field(header, 31, 29);
  const bool is_one_word = type == kMemoryInterface
                               ? field(header, 28, 23) < 0x10
                               : type == kGraphics && field(header, 28, 27) == 1;
  return is_one_word ? 1 : field(header, 7, 0) + 2;
}

}  // namespace

void CommandStreamer::run(uint64_t batch) {
  std::vector<uint64_t> stack{batch};
  while (!stack.empty()) {
    const auto* const command = reinterpret_cast<uint32_t*>(host_address(stack.back(), 4));
    const int length = length_in_words(command[0]);
    stack.back() += 4 * length;
    const uint32_t type = field(command[0], 31, 29);
    if (type == kBlitter) report("the copy engine is not modelled: command " + hex(command[0]));
    if (type == kGraphics) run_graphics_command(command);
    if (type != kMemoryInterface) continue;
    switch (field(command[0], 28, 23)) {
      case kBatchBufferStart:
        if (const bool returns = field(command[0], 22, 22); !returns) stack.pop_back();
        stack.push_back(address_at(command + 1));
        break;
      case kBatchBufferEnd:
        stack.pop_back();
        break;
      case kStoreDataImmediate:
        write(address_at(command + 1), command + 3, 4 * (length - 3));
        break;
      case kStoreRegisterMemory:
        write_timestamp(address_at(command + 2), 4);
        break;
      case kFlushDword:
        if (field(command[0], 15, 14)) write(address_at(command + 1, 8), command + 3, 8);
    }
  }
}

void CommandStreamer::run_graphics_command(const uint32_t* command) {
  const uint32_t opcode = field(command[0], 31, 16);
  if (opcode == kPipeControl) {
    const uint32_t post_sync = field(command[1], 15, 14);
    if (post_sync == kWriteImmediate) write(address_at(command + 2), command + 4, 8);
    if (post_sync == kWriteTimestamp) write_timestamp(address_at(command + 2), 8);
  } else if (opcode == kStateBaseAddress) {
    const auto update = [&](uint64_t& base, int word) {
      if (command[word] & 1) base = address_at(command + word, 4096);
    };
    update(general_state_, 1);
    update(surface_states_, 4);
    update(instructions_, 10);
  } else if ((opcode & ~3u) == kComputeWalker) {
    walk(command);
  }
}

void CommandStreamer::walk(const uint32_t* walker) {
  static constexpr int kLocalMemoryKib[32] = {0,  1,  2,  4,   8,   16,  32, 64,
                                              24, 48, 96, 128, 192, 256, 384};
  static constexpr int kWalkOrders[8][3] = {{0, 1, 2}, {0, 2, 1}, {1, 0, 2},
                                            {2, 0, 1}, {1, 2, 0}, {2, 1, 0}};
  const bool xe2 = hardware().is_xe2_or_later();
  const uint32_t* const descriptor = walker + (xe2 ? 19 : 18);  // INTERFACE_DESCRIPTOR_DATA
  const uint32_t* const post_sync = descriptor + 8;

  Dispatch dispatch{};
  dispatch.code = instructions_ + (descriptor[0] & -64);
  dispatch.general_state = general_state_;
  dispatch.surface_states = surface_states_;
  dispatch.binding_table = field(descriptor[4], 20, 5) << 5;
  dispatch.indirect_data = walker[3];
  dispatch.inline_data = field(walker[4], 25, 25) ? post_sync + 5 : nullptr;
  for (int d = 0; d < 3; ++d) {
    dispatch.groups[d] = walker[7 + d];
    dispatch.local_size[d] = field(walker[6], 10 * d + 9, 10 * d) + 1;
  }
  dispatch.walk_order = kWalkOrders[field(walker[4], 24, 22)];
  dispatch.local_ids = field(walker[4], 29, 29) ? field(walker[4], 28, 26) : 0;
  dispatch.threads = field(descriptor[5], 9, 0);
  dispatch.simd = 8 << field(walker[4], 31, 30);
  dispatch.last_thread_mask = walker[5];
  dispatch.local_memory_bytes = 1024 * kLocalMemoryKib[field(descriptor[5], 20, 16)];
  launch(dispatch);

  const uint32_t operation = field(post_sync[0], 1, 0);
  if (operation == kWriteImmediate) write(address_at(post_sync + 1), post_sync + 3, 8);
  if (operation == kWriteTimestamp)
    for (int i = 0, bytes = xe2 ? 8 : 4; i < 4; ++i)
      write_timestamp(address_at(post_sync + 1) + i * bytes, bytes);
}

}  // namespace card
