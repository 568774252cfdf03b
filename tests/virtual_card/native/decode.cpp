// Reads a kernel from the listing that Intel's assembler, iga64, makes of its machine code.
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <string_view>
#include <unordered_map>

#include "branches.hpp"
#include "memory.hpp"

namespace card {
namespace {

using std::string_view;

template <size_t N>
int index_in(const string_view (&names)[N], string_view name) {
  const auto found = std::find(names, names + N, name);
  if (found == names + N) throw Fault("unknown instruction");
  return found - names;
}

// Takes a line of assembly apart, from left to right.
class Scanner {
 public:
  explicit Scanner(const std::string& line) : at_(line.c_str()) {}

  bool take(string_view text) {
    if (std::strncmp(at_, text.data(), text.size())) return false;
    at_ += text.size();
    return true;
  }
  void expect(string_view text) {
    if (!take(text)) throw Fault("unknown instruction");
  }
  bool at_number() const { return std::isdigit(at_[*at_ == '-']); }
  uint64_t number() {
    if (!at_number()) throw Fault("unknown instruction");
    return std::strtoull(at_, const_cast<char**>(&at_), 0);
  }
  string_view name() {
    const char* const start = at_;
    while (std::isalnum(*at_)) ++at_;
    return {start, size_t(at_ - start)};
  }
  // Goes to the next word. Options, which are the scoreboard's, and comments are no words.
  bool has_word() {
    while (*at_ == ' ') ++at_;
    return *at_ && *at_ != '{' && *at_ != '/';
  }
  bool at_label() { return has_word() && *at_ == 'L'; }
  bool has_option(const char* option) const { return std::strstr(at_, option); }

 private:
  const char* at_;
};

int flag_bit(Scanner& scan) {
  scan.expect("f");
  const int whole = scan.number();
  scan.expect(".");
  return 32 * whole + 16 * scan.number();
}

// Such as (W&~f0.1.any16h)
void read_predicate(Scanner& scan, Instruction& in) {
  in.ignores_mask = scan.take("W");
  if (scan.take(")")) return;
  scan.take("&");
  in.inverts_predicate = scan.take("~");
  in.predicate = flag_bit(scan);
  in.needs_all = scan.take(".all");
  if ((in.needs_all || scan.take(".any")) && !(in.is_vertical = scan.take("v"))) {
    in.predicate_group = scan.at_number() ? scan.number() : kMaxLanes + 1;
    scan.take("h");
  }
  scan.expect(")");
}

int register_start(Scanner& scan) {
  const int size = hardware().register_bytes;
  if (scan.take("null")) return kNull;
  if (scan.take("acc")) return kAccumulators + size * scan.number();
  if (scan.take("a0")) return kAddress;
  if (scan.take("cr0")) return kControl;
  if (scan.take("sr0")) return kState;
  if (scan.take("s0")) return kScalar;
  if (scan.take("ce0") || scan.take("ce")) return kChannelEnable;
  if (scan.take("f")) return kFlags + 4 * scan.number();
  scan.expect("r");
  return size * scan.number();
}

// <vertical;width,horizontal>, or a part of that: destinations and ternary sources have less.
void read_region(Scanner& scan, Operand& operand) {
  const int first = scan.number();
  operand.vertical = first;
  if (scan.take(",")) {
    operand.address_per_row = true;
    operand.vertical = 0;
    operand.width = first;
    operand.horizontal = scan.number();
  } else if (scan.take(";")) {
    const int second = scan.number();
    const bool has_width = scan.take(",");
    operand.horizontal = has_width ? scan.number() : second;
    operand.width = has_width ? second : !second ? 1 : first ? first / second : kMaxLanes;
  }
  scan.expect(">");
}

Type read_type(Scanner& scan) {
  static constexpr string_view kNames[] = {"ub", "b",  "uw", "w",  "ud", "d", "uq", "q",
                                           "hf", "bf", "f",  "df", "uv", "v", "vf"};
  return Type(index_in(kNames, scan.name()));
}

Operand read_operand(Scanner& scan) {
  Operand operand;
  int element = 0;
  if (scan.at_number()) {
    operand.is_immediate = true;
    operand.immediate = scan.number();
  } else {
    operand.negate = scan.take("-");
    operand.invert = scan.take("~");
    operand.absolute = scan.take("(abs)");
    if (scan.take("r[a0.")) {
      operand.address_register = scan.number();
      operand.at = scan.take(", ") || scan.take(",") ? scan.number() : 0;
      scan.expect("]");
    } else {
      operand.at = register_start(scan);
      if (scan.take(".")) element = scan.at_number() ? scan.number() : (scan.name(), 0);  // mme
    }
    if (scan.take("<")) read_region(scan, operand);
  }
  if (scan.take(":")) operand.type = read_type(scan);
  operand.at += element * bytes_of(operand.type);
  return operand;
}

void read_operands(Scanner& scan, Instruction& in) {
  static constexpr string_view kConditions[] = {"",   "eq", "ne", "lt", "le",
                                                "gt", "ge", "un", "ov", "eo"};
  scan.has_word();
  if (!(in.saturates = scan.take("(sat)")) && scan.take("(")) {
    in.condition = Condition(index_in(kConditions, scan.name()));
    scan.expect(")");
    in.condition_flag = flag_bit(scan);
    scan.has_word();
    in.saturates = scan.take("(sat)");
  }
  in.destination = read_operand(scan);
  while (scan.has_word()) in.sources.at(in.source_count++) = read_operand(scan);
}

// The result, the addresses, the data with its length, and the two descriptors.
void read_send(Scanner& scan, Instruction& in) {
  const auto next = [&] { return scan.has_word(), read_operand(scan); };
  in.destination = next();
  scan.has_word();
  if (scan.take("r[s0.")) {  // Xe3 can gather the whole payload from a list of registers
    in.sources[0].at = kScalar + scan.number();
    scan.expect("]");
  } else {
    in.sources[0] = next();
    scan.has_word();
    in.sources[1].at = register_start(scan);
    if (scan.take(":")) in.data_registers = scan.number();
  }
  scan.has_word();
  Operand& extended = in.extended_descriptor;
  if (scan.at_number()) extended.immediate = scan.number();
  scan.take(":");
  if (scan.take("a0.")) extended.at = kAddress + 4 * scan.number();
  in.descriptor = next();
  in.ends_thread = scan.has_option("EOT");
  in.execute = execute_send;
}

void read_alu(Scanner& scan, string_view name, string_view suffix, Instruction& in) {
#define CARD_NAME(name) #name,
  static constexpr string_view kOpcodes[] = {CARD_ALU_OPCODES(CARD_NAME)};
  static constexpr string_view kMath[] = {"inv", "log", "exp",  "sqt",  "rsqt",
                                          "sin", "cos", "invm", "rsqtm"};
  in.opcode = name == "movi" ? op_mov : Opcode(index_in(kOpcodes, name));
  if (in.opcode == op_math) in.function = index_in(kMath, suffix);
  if (in.opcode == op_bfn) in.function = std::stoi(std::string(suffix), nullptr, 0);
  // Xe-HPG has no macl, and spells it as a mach that leaves the accumulator alone.
  if (in.opcode == op_mach && hardware().register_bytes == 32 && !scan.has_option("AccWrEn"))
    in.opcode = op_macl;
  read_operands(scan, in);
  if (name == "movi") {  // each lane has its own address, whatever the region says
    Operand& source = in.sources[0];
    source.address_per_row = true, source.width = 1, source.vertical = 0, in.source_count = 1;
  }
  bind_alu(in);
}

using Labels = std::unordered_map<uint64_t, int>;

Instruction read_instruction(const std::string& line, const Labels& labels) {
  Scanner scan(line);
  Instruction in;
  if (scan.has_word() && scan.take("(")) read_predicate(scan, in);
  scan.has_word();
  const string_view name = scan.name(), suffix = scan.take(".") ? scan.name() : "";
  if (scan.has_word() && name != "sync" && scan.take("(")) {
    in.lanes = scan.number();
    scan.expect("|M");
    in.first_lane = scan.number();
    scan.expect(")");
  }
  in.all_lanes = (uint64_t{1} << in.lanes) - 1;
  if (in.predicate_group > kMaxLanes) in.predicate_group = in.lanes;

  if (name == "nop" || (name == "sync" && suffix != "bar")) {
    in.execute = execute_nothing;
  } else if (name == "sync") {
    in.sources[0] = read_operand(scan);
    in.execute = execute_barrier_wait;
  } else if (name == "send") {
    static constexpr string_view kFunctions[] = {"ugm", "slm", "gtwy", "dc0"};
    in.function = index_in(kFunctions, suffix);
    read_send(scan, in);
  } else if (name == "dpas" || name == "dpasw") {
    static constexpr string_view kShapes[] = {"8x1", "8x2", "8x3", "8x4",
                                              "8x5", "8x6", "8x7", "8x8"};
    in.function = index_in(kShapes, suffix) + 1;
    read_operands(scan, in);
    bind_dpas(in, name == "dpasw");
  } else if ((in.execute = branch_named(name, scan.at_label()))) {
    const auto label = [&] { return scan.expect("L"), labels.at(scan.number()); };
    if (scan.at_label())
      in.join = label();
    else
      in.sources[0] = read_operand(scan);
    in.target = scan.has_word() ? label() : in.join;
  } else {
    read_alu(scan, name, suffix, in);
  }
  return in;
}

// On Xe-HPG the compiler starts some chains of dpas with a dummy, to clear the unit's read cache
// (createADummyDpasRSWAInst in IGC). It names the live sums as its result, yet must not change
// them.
bool is_dummy_dpas(const Program& program, size_t index) {
  const Instruction &in = program.instructions[index], &next = program.instructions[index + 1];
  const std::string& text = program.text[index];
  return in.sources[0].is_null() && in.sources[1].at == in.sources[2].at &&
         next.execute == in.execute && next.destination.at == in.destination.at &&
         text.find(" dpas.") != text.npos && text.find("Atomic") != text.npos;
}

Program read_listing(const std::filesystem::path& path) {
  Program program;
  Labels labels;
  std::vector<int> addresses;
  std::ifstream listing(path);
  for (std::string line; std::getline(listing, line);) {
    const auto both_spaces = [](char a, char b) { return a == ' ' && b == ' '; };
    line.erase(std::unique(line.begin(), line.end(), both_spaces), line.end());
    if (line[0] == 'L') labels[std::stoul(line.substr(1))] = program.text.size();
    if (!Scanner(line).take("/* [")) continue;  // which holds the address
    addresses.push_back(std::stoi(line.substr(4), nullptr, 16));
    program.text.push_back(line.substr(line.find("*/") + 2));
  }
  program.text.push_back("illegal // the end of the kernel");
  addresses.push_back(INT32_MAX);
  program.instructions.resize(program.text.size());
  for (size_t i = 0; i < program.text.size(); ++i) {
    try {
      program.instructions[i] = read_instruction(program.text[i], labels);
    } catch (const Fault&) {  // it is one only if it is reached
      program.instructions[i].execute = execute_unknown;
    }
    program.instructions[i].address = addresses[i];
  }
  for (size_t i = 0; i + 1 < program.text.size(); ++i)
    if (is_dummy_dpas(program, i)) program.instructions[i].execute = execute_nothing;
  return program;
}

// Listings are kept, since making one takes longer than most launches.
std::filesystem::path disassemble(string_view code, size_t hash) {
  const std::string platform = hardware().iga_platform;
  const std::filesystem::path folder = std::getenv("VIRTUAL_CARD_LISTINGS");
  const std::filesystem::path listing = folder / (platform + "-" + hex(hash) + ".asm");
  if (exists(listing)) return listing;
  const std::string own = std::to_string(getpid()), scratch = folder / own;
  std::ofstream(scratch + ".bin") << code;
  const std::string command = R"(cd "$VIRTUAL_CARD_LISTINGS" && "$VIRTUAL_CARD_IGA" -d )"
                              "-Xprint-pc -Xprint-hex-floats -Xno-print-bfnexprs -p=" +
                              platform + " " + own + ".bin -o " + own + ".asm";
  if (std::system(command.c_str())) throw Fault("iga64 cannot disassemble " + scratch + ".bin");
  std::filesystem::remove(scratch + ".bin");
  std::filesystem::rename(scratch + ".asm", listing);
  return listing;
}

// A kernel ends where the zeros of its padding begin.
string_view code_at(uint64_t address) {
  const Span span = span_of(address, 16);
  const auto* const code = reinterpret_cast<const char*>(span.at(address));
  size_t bytes = 0;
  while (span.holds(address + bytes, 4) && field(load<uint32_t>(code + bytes), 6, 0)) {
    const bool is_compacted = field(load<uint32_t>(code + bytes), 29, 29);
    bytes += is_compacted ? 8 : 16;
  }
  return {code, bytes};
}

}  // namespace

const Program& program_at(uint64_t address) {
  static auto& programs = *new std::map<size_t, Program>;
  const string_view code = code_at(address);
  const size_t hash = std::hash<string_view>()(code);
  if (!programs.count(hash)) programs[hash] = read_listing(disassemble(code, hash));
  return programs[hash];
}

}  // namespace card
