// Loads, stores, atomics, barrier signals and the end of a thread. Loads and stores follow
// LSC_UNTYPED.md in IGC's documentation/visa/instructions.
#include "message.hpp"

namespace card {
namespace {

constexpr uint32_t kArgumentSurface = 255, kMaxScratchBytes = 2 << 20;
// The compiler sets this bit in local addresses, so that offset 0 is no null pointer.
constexpr uint32_t kLocalMarker = 1 << 28;

uint8_t* scratch(Thread& thread, uint64_t offset, int bytes) {
  if (offset + bytes > kMaxScratchBytes)
    throw Fault("an access at " + hex(offset) + " is outside the thread's scratch memory");
  if (thread.scratch.size() < offset + bytes) thread.scratch.resize(offset + bytes, 0xff);
  return &thread.scratch[offset];
}

uint32_t apply_atomic(int operation, uint32_t old, uint32_t x) {
  enum { kInc = 0x08, kDec, kLoad, kStore, kAdd, kSub, kMin, kMax, kUnsignedMin, kUnsignedMax };
  enum { kAnd = 0x18, kOr, kXor };
  switch (operation) {
    case kInc:
      return old + 1;
    case kDec:
      return old - 1;
    case kLoad:
      return old;
    case kStore:
      return x;
    case kAdd:
      return old + x;
    case kSub:
      return old - x;
    case kMin:
      return std::min<int32_t>(old, x);
    case kMax:
      return std::max<int32_t>(old, x);
    case kUnsignedMin:
      return std::min(old, x);
    case kUnsignedMax:
      return std::max(old, x);
    case kAnd:
      return old & x;
    case kOr:
      return old | x;
    case kXor:
      return old ^ x;
    default:
      throw Fault("unknown instruction");
  }
}

// From its entry in the binding table, and the RENDER_SURFACE_STATE that this points to.
Span bound_buffer(const WorkGroup& group, int index) {
  if (!group.is_lenient) throw Fault("a buffer is addressed by 32-bit offsets, which end at 4 GB");
  const Dispatch& dispatch = group.dispatch;
  const auto word = [&](uint32_t offset) {
    return load<uint32_t>(host_address(dispatch.surface_states + offset, 4));
  };
  const uint32_t state = word(dispatch.binding_table + 4 * index) & -64;
  const uint32_t size = word(state + 8), depth = word(state + 12);
  const uint64_t last = field(size, 6, 0) | field(size, 29, 16) << 7 | field(depth, 31, 21) << 21;
  return {word(state + 32) | uint64_t{word(state + 36)} << 32, last + 1};
}

// Past a bound buffer's end there are zeros.
void read_clipped(WorkGroup& group, const Span& buffer, uint64_t address, int bytes, uint8_t* to) {
  std::memset(to, 0, bytes);
  const int64_t inside = std::min<int64_t>(bytes, buffer.address + buffer.bytes - address);
  if (inside > 0) std::memcpy(to, group.global(address, inside), inside);
}

// The different cache lines of one message.
class Lines {
 public:
  void add(uint64_t address, int bytes) {
    for (uint64_t line = address / kLineBytes; line <= (address + bytes - 1) / kLineBytes; ++line)
      if (std::find(lines_, lines_ + count_, line) == lines_ + count_) lines_[count_++] = line;
  }
  int count() const { return count_; }

 private:
  uint64_t lines_[2 * kMaxLanes];
  int count_ = 0;
};

// A message that has an address for each lane, or one for a transposed run of elements.
class Access {
 public:
  Access(Thread& thread, const Instruction& in, const Message& message)
      : thread_(thread),
        group_(*thread.group),
        message_(message),
        bytes_(message.element_bytes() * message.vector_length()) {
    const int model = message.address_model();
    const uint32_t surface = field(message.extended, 31, 24);
    const bool has_offset = hardware().is_xe2_or_later();
    if (model == Message::kFlat) {
      space_ = in.function == kLocal ? kLocalSpace : kGlobalSpace;
      offset_ = has_offset ? signed_field(message.extended, 31, 12) : 0;
    } else if (model == Message::kSurfaceState) {
      space_ = kScratchSpace;
      offset_ = signed_field(in.extended_descriptor.immediate, 31, 15);
    } else if (model == Message::kBindingTable && surface == kArgumentSurface) {
      space_ = kArgumentSpace;
      offset_ = has_offset ? signed_field(message.extended, 23, 12) : 0;
    } else {
      buffer_ = bound_buffer(group_, surface);
      if (model == Message::kBindless) throw Fault("unknown instruction");
      space_ = kGlobalSpace;
      offset_ = has_offset ? signed_field(message.extended, 23, 12) : 0;
    }
  }

  void run() {
    // A load may overwrite its own addresses.
    uint64_t addresses[kMaxLanes];
    each_lane([&](int lane) { addresses[lane] = address_of(lane); });
    const int operation = message_.operation();
    if (operation == Message::kStore) {
      each_lane([&](int lane) { write(lane, addresses[lane]); });
    } else if (operation != Message::kLoad) {
      each_lane([&](int lane) { update(lane, addresses[lane]); });
    } else if (message_.result) {
      each_lane([&](int lane) { read(lane, addresses[lane]); });
    } else if (!group_.is_lenient) {  // a prefetch can fault too
      each_lane([&](int lane) { locate(addresses[lane]); });
    }
    count(addresses);
  }

 private:
  enum Space { kGlobalSpace, kLocalSpace, kScratchSpace, kArgumentSpace };

  template <class Visit>
  void each_lane(Visit visit) const {
    for (uint32_t lanes = message_.enabled; lanes; lanes &= lanes - 1) visit(__builtin_ctz(lanes));
  }

  uint64_t address_of(int lane) const {
    const int size = message_.address_bytes();
    const uint8_t* const at = message_.addresses + lane * size;
    if (size == 8) return load<uint64_t>(at) + offset_;
    const uint32_t address = (size == 4 ? load<uint32_t>(at) : load<uint16_t>(at)) + offset_;
    return space_ == kLocalSpace ? address & ~kLocalMarker : buffer_.address + address;
  }

  uint8_t* locate(uint64_t address) {
    const bool is_vector = message_.is_transposed() || message_.vector_length() > 1;
    if (is_vector && address & (message_.element_bytes() - 1))
      throw Fault("a vector at " + hex(address) + " is not aligned to its elements");
    if (buffer_.bytes && !buffer_.holds(address, bytes_))  // stores are lost there
      return read_clipped(group_, buffer_, address, bytes_, nowhere_), nowhere_;
    switch (space_) {
      case kGlobalSpace:
        return group_.global(address, bytes_);
      case kLocalSpace:
        return group_.local_memory.at(address, bytes_);
      case kScratchSpace:
        return scratch(thread_, address, bytes_);
      default:
        return host_address(group_.dispatch.general_state + address, bytes_);
    }
  }

  bool finds_races() const { return space_ == kLocalSpace && group_.barriers.all_were_whole(); }

  // In registers, a vector's components lie apart, each with all lanes' values.
  void read(int lane, uint64_t address) {
    const uint8_t* const memory = locate(address);
    if (finds_races()) group_.local_memory.note_read(address, bytes_, thread_.accessor());
    if (message_.is_transposed()) return void(std::memcpy(message_.result, memory, bytes_));
    const int length = message_.vector_length(), size = message_.element_bytes();
    const int apart = message_.result_registers() * group_.register_bytes / length;
    uint8_t* const to = message_.result + lane * message_.slot_bytes();
    if (size == 1) return store<uint32_t>(to, *memory);
    if (size == 2) return store<uint32_t>(to, load<uint16_t>(memory));
    for (int i = 0; i < length; ++i)
      size == 4 ? store(to + i * apart, load<uint32_t>(memory + 4 * i))
                : store(to + i * apart, load<uint64_t>(memory + 8 * i));
  }

  void write(int lane, uint64_t address) {
    uint8_t* const memory = locate(address);
    const int length = message_.vector_length();
    const uint8_t* values = message_.data + lane * message_.slot_bytes();
    uint8_t gathered[64];
    if (!message_.is_transposed() && length > 1) {
      const int size = message_.element_bytes(), apart = message_.data_bytes / length;
      for (int i = 0; i < length; ++i) std::memcpy(gathered + i * size, values + i * apart, size);
      values = gathered;
    }
    if (finds_races()) group_.local_memory.note_write(address, bytes_, values, thread_.accessor());
    std::memcpy(memory, values, bytes_);
  }

  void update(int lane, uint64_t address) {
    if (bytes_ != 4) throw Fault("unknown instruction");
    uint8_t* const memory = locate(address);
    if (finds_races()) group_.local_memory.note_atomic(address, bytes_, thread_.accessor());
    const uint32_t old = load<uint32_t>(memory), x = load<uint32_t>(message_.data + 4 * lane);
    store(memory, apply_atomic(message_.operation(), old, x));
    if (message_.result) store(message_.result + 4 * lane, old);
  }

  void count(const uint64_t* addresses) {
    Counts& counts = group_.counts;
    const bool loads = message_.operation() == Message::kLoad;
    if (!loads) thread_.idle_loops = 0;
    counts.scratch_messages += space_ == kScratchSpace;
    if (space_ != kGlobalSpace || !group_.counts_lines) return;
    Lines lines;
    each_lane([&](int lane) { lines.add(addresses[lane], bytes_); });
    count_global(counts, message_, __builtin_popcount(message_.enabled) * bytes_, lines.count());
  }

  Thread& thread_;
  WorkGroup& group_;
  const Message& message_;
  const int bytes_;  // for each lane
  Space space_;
  int64_t offset_;
  Span buffer_;  // if the addresses are offsets in one
  uint8_t nowhere_[512];
};

// Xe-HPG's older data port, through which the compiler reads arguments and spills registers.
void access_data_cache(Thread& thread, const Instruction& in, const Message& message) {
  const uint32_t descriptor = message.descriptor;
  if (const bool is_scratch = field(descriptor, 18, 18); is_scratch) {
    ++thread.group->counts.scratch_messages;
    const int bytes = 32 << field(descriptor, 13, 12);
    uint8_t* const memory = scratch(thread, 32 * field(descriptor, 11, 0), bytes);
    if (const bool writes = field(descriptor, 17, 17); !writes)
      return void(std::memcpy(message.result, memory, bytes));
    for (int word = 0; word < bytes / 4; ++word)
      if (message.enabled >> word % in.lanes & 1)
        std::memcpy(memory + 4 * word, message.data + 4 * word, 4);
    return;
  }
  constexpr uint32_t kAlignedBlockRead = 1, kStatelessSurface = 253;
  if (field(descriptor, 18, 14) != kAlignedBlockRead) throw Fault("unknown instruction");
  const int bytes = std::max(16, 8 << field(descriptor, 10, 8));
  const uint32_t surface = field(descriptor, 7, 0), offset = load<uint32_t>(message.addresses + 8);
  WorkGroup& group = *thread.group;
  if (surface == kStatelessSurface)
    return void(std::memcpy(message.result,
                            host_address(group.dispatch.general_state + offset, bytes), bytes));
  const Span buffer = bound_buffer(group, surface);
  read_clipped(group, buffer, buffer.address + offset, bytes, message.result);
  count_global(group.counts, message, bytes, (offset % kLineBytes + bytes - 1) / kLineBytes + 1);
}

void signal_gateway(Thread& thread, const Message& message) {
  constexpr uint32_t kBarrierSignal = 4;
  if (field(message.descriptor, 2, 0) != kBarrierSignal) throw Fault("unknown instruction");
  WorkGroup& group = *thread.group;
  group.barriers.signal(load<uint32_t>(message.addresses + 8), group.dispatch.threads,
                        thread.barriers);
}

// On Xe3, s0 can list the payload's registers: those of the addresses, and then those of the data.
void gather_payload(const Thread& thread, const Instruction& in, Message& message, uint8_t* to) {
  const int size = thread.group->register_bytes, count = message.payload_registers();
  for (int i = 0; i < count; ++i)
    std::memcpy(to + i * size, thread.registers + size * thread.registers[in.sources[0].at + i],
                size);
  const bool has_header = message.operation() == Message::kStoreBlock || message.is_transposed();
  const int lanes = std::max<int>(in.lanes, 16);
  const int address_bytes = has_header ? size : std::max(size, lanes * message.address_bytes());
  message.addresses = to;
  message.data = to + address_bytes;
  message.data_bytes = count * size - address_bytes;
}

}  // namespace

void execute_send(Thread& thread, const Instruction& in) {
  uint8_t* const registers = thread.registers;
  const auto value_of = [&](const Operand& descriptor) -> uint32_t {
    return descriptor.at == kNull ? descriptor.immediate
                                  : load<uint32_t>(registers + descriptor.at);
  };
  Message message{value_of(in.descriptor),
                  value_of(in.extended_descriptor),
                  thread.enabled(in),
                  registers + in.sources[0].at,
                  registers + in.sources[1].at,
                  in.data_registers * thread.group->register_bytes,
                  in.destination.is_null() ? nullptr : registers + in.destination.at};
  if (!message.enabled) return;
  if (in.ends_thread) return void(thread.state = Thread::kEnded);
  ++thread.group->counts.messages;
  uint8_t gathered[16 * 64];
  if (in.sources[0].at >= kScalar && in.sources[0].at < kNull)
    gather_payload(thread, in, message, gathered);

  if (in.function == kGateway) return signal_gateway(thread, message);
  if (in.function == kDataCache) return access_data_cache(thread, in, message);
  const int operation = message.operation();
  if (operation == Message::kFence) return;  // every access is done when its instruction is
  if (operation == Message::kLoadBlock || operation == Message::kStoreBlock)
    return access_block(thread, message);
  const bool is_atomic = operation >= Message::kFirstAtomic && operation <= Message::kLastAtomic;
  if (operation != Message::kLoad && operation != Message::kStore && !is_atomic)
    throw Fault("unknown instruction");
  Access(thread, in, message).run();
}

}  // namespace card
