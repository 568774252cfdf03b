// A decoded instruction of an Xe vector engine.
#pragma once
#include <array>
#include <string>
#include <vector>

#include "card.hpp"

namespace card {

inline constexpr int kMaxLanes = 32;

// Where each register lies in a thread's one array of bytes.
enum RegisterFile {
  kGeneralBytes = 256 * 64,
  kAccumulators = kGeneralBytes,
  kFlags = kAccumulators + 1024,
  kAddress = kFlags + 64,         // a0
  kControl = kAddress + 64,       // cr0
  kState = kControl + 64,         // sr0
  kDispatchMask = kState + 8,     // sr0.2
  kChannelEnable = kState + 64,   // ce
  kScalar = kChannelEnable + 64,  // s0
  kNull = kScalar + 64,
  kRegisterBytes = kNull + 2048,
};

// Signed integers are odd. The last three are immediates that pack a vector into 32 bits.
enum Type : uint8_t { kUB, kB, kUW, kW, kUD, kD, kUQ, kQ, kHF, kBF, kF, kDF, kUV, kV, kVF };

constexpr int bytes_of(Type type) {
  constexpr int kBytes[] = {1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8, 2, 2, 4};
  return kBytes[type];
}
constexpr bool is_float(Type type) { return (type >= kHF && type <= kDF) || type == kVF; }
constexpr bool is_signed(Type type) { return type & 1; }

struct Operand;
// Moves an operand's lanes between the registers and an array of the type that the ALU works in.
using Transfer = void (*)(uint8_t* registers, const Operand&, void* lanes, uint32_t enabled);

struct Operand {
  Transfer transfer = nullptr;
  uint64_t immediate = 0;
  int at = kNull;  // in bytes; for an indirect operand, what is added to its address register
  // Lane l is element l / width * vertical + l % width * horizontal.
  uint8_t vertical = 1, width = 1, horizontal = 0;
  int8_t address_register = -1;  // a0's word, for an indirect operand
  bool address_per_row = false;
  Type type = kUD;
  bool is_immediate = false, negate = false, absolute = false, invert = false;

  bool is_null() const { return at == kNull && !is_immediate && address_register < 0; }
};

// clang-format off
#define CARD_ALU_OPCODES(X)                                                                   \
  X(add) X(add3) X(addc) X(and) X(asr) X(avg) X(bfe) X(bfi1) X(bfi2) X(bfn) X(bfrev) X(cbit)  \
  X(cmp) X(csel) X(dp4a) X(fbh) X(fbl) X(frc) X(lzd) X(mach) X(macl) X(mad) X(math) X(mov)    \
  X(mul) X(not) X(or) X(rndd) X(rnde) X(rndu) X(rndz) X(rol) X(ror) X(sel) X(shl) X(shr)      \
  X(subb) X(xor)
// clang-format on

#define CARD_ENUMERATOR(name) op_##name,
enum Opcode : uint8_t { CARD_ALU_OPCODES(CARD_ENUMERATOR) };
#undef CARD_ENUMERATOR

enum Condition : uint8_t { kNone, kEq, kNe, kLt, kLe, kGt, kGe, kUnordered, kOverflow, kEarlyOut };
enum MathFunction { kInv, kLog, kExp, kSqrt, kRsqrt, kSin, kCos, kInvm, kRsqrtm };
enum SharedFunction { kGlobal, kLocal, kGateway, kDataCache };

struct Thread;

struct Instruction {
  void (*execute)(Thread&, const Instruction&) = nullptr;
  uint32_t all_lanes = 1;
  uint8_t lanes = 1, first_lane = 0;
  bool ignores_mask = false;  // (W)

  // Flags are named by the number of their first bit.
  int16_t predicate = -1, condition_flag = -1;
  bool inverts_predicate = false, needs_all = false;
  bool is_vertical = false;     // .anyv and .allv join the same bits of f0 and f1
  uint8_t predicate_group = 0;  // for .any and .all: how many lanes share one answer
  Condition condition = kNone;

  Opcode opcode = op_mov;
  bool saturates = false;
  uint8_t source_count = 0;
  // bfn's truth table, math's function, dpas's rows, or a send's shared function.
  int function = 0;
  Operand destination;
  std::array<Operand, 3> sources;

  // A branch's next join, and where its lanes go on. Both are indices of instructions.
  int join = 0, target = 0;
  int address = 0;  // in bytes from the first instruction, for jumps by a register

  // A send's descriptors, each an immediate or a part of a0.
  Operand descriptor, extended_descriptor;
  uint8_t data_registers = 0;
  bool ends_thread = false;
};

struct Program {
  std::vector<Instruction> instructions;
  std::vector<std::string> text;
};

// Decodes the kernel at that address, or finds it among those decoded before.
const Program& program_at(uint64_t address);

// Each picks the instruction's `execute`. What it does not model, it throws a Fault for.
void bind_alu(Instruction&);
void bind_dpas(Instruction&, bool is_wide);

void execute_send(Thread&, const Instruction&);

}  // namespace card
