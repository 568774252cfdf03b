// 2D block loads, prefetches and stores. The layouts are LSC_UNTYPED.md's in IGC's
// documentation/visa/instructions, and the rules are those of SPV_INTEL_2d_block_io.
#include "message.hpp"

namespace card {
namespace {

int next_power_of_two(int x) { return x <= 1 ? 1 : 2 << (31 - __builtin_clz(x - 1)); }

struct Block {
  uint64_t base;
  int64_t width, height, pitch;  // of the surface: bytes, rows, bytes
  int64_t x, y;                  // in elements and rows
  int columns, rows, count, element_bytes;

  explicit Block(const Message& message) {
    const auto word = [&](int i) { return load<uint32_t>(message.addresses + 4 * i); };
    const uint32_t offsets = hardware().is_xe2_or_later() ? message.extended : 0;
    base = load<uint64_t>(message.addresses);
    width = word(2) + int64_t{1};
    height = word(3) + int64_t{1};
    pitch = word(4) + int64_t{1};
    x = int32_t(word(5)) + int64_t{signed_field(offsets, 21, 12)};
    y = int32_t(word(6)) + int64_t{signed_field(offsets, 31, 22)};
    columns = field(word(7), 7, 0) + 1;
    rows = field(word(7), 15, 8) + 1;
    count = field(word(7), 19, 16) + 1;
    element_bytes = message.element_bytes();
  }

  const char* broken_rule(bool is_lenient) const {
    constexpr int64_t kMax = 1 << 24;
    if (base % 64) return "the base is aligned to 64 bytes";
    if ((width < 64 && !is_lenient) || width > kMax || width % std::max(4, element_bytes))
      return "the width is 64 to 2^24 bytes, in whole words";
    if (height > kMax) return "the height is 1 to 2^24";
    // A pitch of exactly 2^24 is known to fail on Xe2.
    if (pitch < width || pitch >= kMax || pitch % 16)
      return "the pitch is a multiple of 16 bytes, from the width to under 2^24";
    if (x * element_bytes % 4) return "the first column lies at a multiple of 4 bytes";
    if (columns * count * element_bytes > 64 || rows > 32)
      return "a block is at most 64 bytes by 32";
    return nullptr;
  }

  void check(bool is_lenient) const {
    if (const char* const rule = broken_rule(is_lenient))
      throw Fault("a 2D block breaks the rule that " + std::string(rule) + " (base " + hex(base) +
                  ", width " + std::to_string(width) + ", height " + std::to_string(height) +
                  ", pitch " + std::to_string(pitch) + ", column " + std::to_string(x) + ")");
  }
};

template <class T>
void scatter(const uint8_t* from, uint8_t* to, int count, int stride) {
  for (int i = 0; i < count; ++i) store(to + i * stride, load<T>(from + i * sizeof(T)));
}

// Copies `count` neighbouring elements to places that are `stride` bytes apart.
void scatter(const uint8_t* from, uint8_t* to, int count, int size, int stride) {
  if (stride == size) return void(std::memcpy(to, from, count * size));
  if (size == 1) return scatter<uint8_t>(from, to, count, stride);
  if (size == 2) return scatter<uint16_t>(from, to, count, stride);
  size == 4 ? scatter<uint32_t>(from, to, count, stride)
            : scatter<uint64_t>(from, to, count, stride);
}

}  // namespace

void access_block(Thread& thread, const Message& message) {
  WorkGroup& group = *thread.group;
  const Block block(message);
  block.check(group.is_lenient);
  ++group.counts.block_messages;
  const int size = block.element_bytes;
  const bool stores = message.operation() == Message::kStoreBlock;
  const bool transposes = message.is_transposed(), interleaves = field(message.descriptor, 7, 7);
  if (hardware().register_bytes != 64 || transposes + interleaves + stores > 1)
    throw Fault("unknown instruction");
  if (stores) thread.idle_loops = 0;

  // In registers, rows are padded to a power of two, and blocks to whole registers.
  const int rows_in_word = interleaves ? 4 / size : 1;
  const int line = next_power_of_two(transposes ? block.rows : block.columns) * size;
  const int block_bytes = (line * (transposes ? block.columns : block.rows) + 63) / 64 * 64;
  const int column_stride = transposes ? line : rows_in_word * size;
  if (message.result) std::memset(message.result, 0, block.count * block_bytes);

  // Outside the surface, loads give zeros and stores do nothing.
  const int64_t left = std::max<int64_t>(block.x, 0);
  const int64_t right = std::min(block.x + block.count * block.columns, block.width / size);
  const int64_t bottom = left < right ? std::min(block.y + block.rows, block.height) : 0;
  for (int64_t y = std::max<int64_t>(block.y, 0); y < bottom; ++y) {
    const uint64_t address = block.base + y * block.pitch + left * size;
    const int bytes = (right - left) * size, row = y - block.y;
    count_global(group.counts, message, bytes, (address % kLineBytes + bytes - 1) / kLineBytes + 1);
    if (!stores && !message.result && group.is_lenient) continue;
    uint8_t* const memory = group.global(address, bytes);
    if (!stores && !message.result) continue;
    const int in_word = row & (rows_in_word - 1);
    const int row_start = transposes ? row * size : (row - in_word) * line + in_word * size;
    for (int i = 0; i < block.count; ++i) {
      const int64_t start = block.x + i * block.columns, first = std::max(start, left);
      const int count = std::min(start + block.columns, right) - first;
      if (count <= 0) continue;
      const int at = i * block_bytes + row_start + (first - start) * column_stride;
      uint8_t* const part = memory + (first - left) * size;
      if (stores)
        std::memcpy(part, message.data + at, count * size);
      else
        scatter(part, message.result + at, count, size, column_stride);
    }
  }
}

}  // namespace card
