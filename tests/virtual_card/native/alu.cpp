// Arithmetic and logic. Integers are worked on in 64 bits, and floats in float or double.
//
// Each operation follows the page of its name in IGC's documentation/visa/instructions, but for
// these, where the machine differs from the virtual ISA:
// - mad adds its first source to the product of the others (nGEN's and Mesa's order).
// - sel with a condition is MIN_MAX.md, and bfi1 and bfi2 are the halves of BFI.md.
// - mach and macl finish a product that a mul began in the accumulator (ngen_emulation.hpp).
// - math is exact to its rounding. invm and rsqtm give the final result and take the early way out
//   of the compiler's refinement, which a card takes only for zeros, infinities and NaN.
#include "operands.hpp"
#include "thread.hpp"

namespace card {
namespace {

template <class T, int N>
struct Lanes {
  alignas(64) T source[3][N];
  alignas(64) T result[N];

  template <class Operation>
  void each(Operation operation) {
    for (int l = 0; l < N; ++l) result[l] = operation(source[0][l], source[1][l], source[2][l]);
  }

  void select(uint32_t first) {
    for (int l = 0; l < N; ++l) result[l] = first >> l & 1 ? source[0][l] : source[1][l];
  }
};

#define EACH(...) lanes.each([&](auto a, auto b, auto c) { return __VA_ARGS__; })

template <int N, class T>
uint32_t compare(Condition condition, const T* left, const T* right) {
  const auto where = [&](auto holds) {
    uint32_t flags = 0;
    for (int l = 0; l < N; ++l) flags |= uint32_t(holds(left[l], right[l])) << l;
    return flags;
  };
  switch (condition) {
    case kEq:
      return where(std::equal_to());
    case kNe:
      return where(std::not_equal_to());
    case kLt:
      return where(std::less());
    case kLe:
      return where(std::less_equal());
    case kGt:
      return where(std::greater());
    case kGe:
      return where(std::greater_equal());
    case kUnordered:
      return where([](T a, T b) { return a != a || b != b; });
    default:
      return ~0u;  // the early way out
  }
}

template <int N, class T>
uint32_t compare_with_zero(Condition condition, const T* values) {
  static constexpr T kZeros[N] = {};
  return compare<N>(condition, values, kZeros);
}

template <class T, int N>
uint32_t compare_sources(const Instruction& in, const Lanes<T, N>& lanes) {
  const T *const a = lanes.source[0], *const b = lanes.source[1];
  if constexpr (std::is_integral_v<T>)
    if (in.sources[0].type == kUQ || in.sources[1].type == kUQ)
      return compare<N>(in.condition, reinterpret_cast<const uint64_t*>(a),
                        reinterpret_cast<const uint64_t*>(b));
  return compare<N>(in.condition, a, b);
}

// An implicit accumulator's lanes start where the destination's do within their register.
int accumulator_lane(const Thread& thread, const Instruction& in) {
  const int at = in.destination.at;
  if (at >= kAccumulators && at < kFlags) return (at - kAccumulators) / 4;
  return at < kAccumulators ? at % thread.group->register_bytes / 4 : 0;
}

template <int N, class Value>
void set_accumulator(Thread& thread, const Instruction& in, uint32_t enabled, Value value) {
  uint8_t* const first = thread.registers + kAccumulators + 4 * accumulator_lane(thread, in);
  for (int l = 0; l < N; ++l)
    if (enabled >> l & 1) store<uint32_t>(first + 4 * l, value(l));
}

int64_t dot_of_bytes(int64_t a, Type a_type, int64_t b, Type b_type) {
  const auto byte = [](int64_t word, Type type, int i) -> int {
    return is_signed(type) ? int8_t(word >> 8 * i) : uint8_t(word >> 8 * i);
  };
  int sum = 0;
  for (int i = 0; i < 4; ++i) sum += byte(a, a_type, i) * byte(b, b_type, i);
  return sum;
}

int64_t leading_zeros(uint32_t bits, int64_t if_none) {
  return bits ? __builtin_clz(bits) : if_none;
}

template <int N>
void compute_bits(const Instruction& in, Lanes<int64_t, N>& lanes) {
  const Type type = in.sources[0].type;
  const int width = 8 * bytes_of(type);
  const uint64_t own_bits = ~uint64_t{0} >> (64 - width);
  const auto rotate_left = [&](uint64_t bits, int by) {
    bits &= own_bits;
    return bits << (by & (width - 1)) | bits >> (-by & (width - 1));
  };
  switch (in.opcode) {
    case op_rol:
      return EACH(rotate_left(a, b));
    case op_ror:
      return EACH(rotate_left(a, -b));
    case op_cbit:
      return EACH(__builtin_popcountll(a & own_bits));
    case op_lzd:
      return EACH(leading_zeros(a, 32));
    case op_fbh:
      return EACH(leading_zeros(a < 0 ? ~a : a, -1));
    case op_fbl:
      return EACH(uint32_t(a) ? __builtin_ctz(a) : -1);
    case op_bfi1:
      return EACH(((int64_t{1} << (a & 31)) - 1) << (b & 31));
    case op_bfi2:
      return EACH(uint32_t(a) ? (b << __builtin_ctz(a) & a) | (c & ~a) : c);
    case op_bfe:
      return lanes.each([&](int64_t size, int64_t offset, int64_t bits) -> int64_t {
        const int unused = 64 - (size & 31);
        if (unused == 64) return 0;
        const int64_t top = bits >> (offset & 31) << unused;
        return is_signed(in.destination.type) ? top >> unused : uint64_t(top) >> unused;
      });
    case op_bfrev:
      return lanes.each([](int64_t bits, int64_t, int64_t) {
        int64_t reversed = 0;
        for (int i = 0; i < 32; ++i) reversed |= (bits >> i & 1) << (31 - i);
        return reversed;
      });
    case op_dp4a:
      return EACH(a + dot_of_bytes(b, in.sources[1].type, c, in.sources[2].type));
    default:
      throw Fault("unknown instruction");
  }
}

template <int N>
void compute(Thread& thread, const Instruction& in, Lanes<int64_t, N>& lanes, uint32_t enabled) {
  const bool wide_source = bytes_of(in.sources[0].type) == 8;
  const int shift_mask = wide_source || bytes_of(in.destination.type) == 8 ? 63 : 31;
  const int64_t *const first = lanes.source[0], *const second = lanes.source[1];
  switch (in.opcode) {
    case op_add:
      return EACH(a + b);
    case op_add3:
      return EACH(a + b + c);
    case op_avg:
      return EACH((a + b + 1) >> 1);
    case op_mad:
      return EACH(a + b * c);
    case op_and:
      return EACH(a & b);
    case op_or:
      return EACH(a | b);
    case op_xor:
      return EACH(a ^ b);
    case op_not:
      return EACH(~a);
    case op_shl:
      return EACH(a << (b & shift_mask));
    case op_shr:
      return EACH((wide_source ? uint64_t(a) : uint32_t(a)) >> (b & shift_mask));
    case op_asr:
      return EACH((wide_source ? a : int32_t(a)) >> (b & shift_mask));
    case op_bfn:
      std::fill_n(lanes.result, N, 0);
      for (int row = 0; row < 8; ++row) {
        if (!(in.function >> row & 1)) continue;
        const int64_t a = (row & 1) - 1, b = (row >> 1 & 1) - 1, c = (row >> 2) - 1;
        for (int l = 0; l < N; ++l)
          lanes.result[l] |= (first[l] ^ a) & (second[l] ^ b) & (lanes.source[2][l] ^ c);
      }
      return;
    case op_addc:
    case op_subb:
      if (in.opcode == op_addc) EACH(int64_t{uint32_t(a)} + uint32_t(b));
      if (in.opcode == op_subb) EACH(int64_t{uint32_t(a)} - uint32_t(b));
      return set_accumulator<N>(thread, in, enabled,
                                [&](int l) { return lanes.result[l] >> 32 & 1; });
    case op_mul:
      EACH(a * b);
      if (in.destination.at >= kAccumulators && in.destination.at < kFlags) {
        int64_t* const wide = thread.wide_accumulators + accumulator_lane(thread, in);
        for (int l = 0; l < N; ++l) wide[l] = enabled >> l & 1 ? lanes.result[l] : wide[l];
      }
      return;
    case op_mach:
    case op_macl: {
      // The mul took the low 16 bits of the second source.
      const int64_t* const wide = thread.wide_accumulators + accumulator_lane(thread, in);
      for (int l = 0; l < N; ++l) lanes.result[l] = wide[l] + first[l] * (second[l] & ~0xffff);
      if (in.opcode == op_macl) return;
      set_accumulator<N>(thread, in, enabled, [&](int l) { return lanes.result[l]; });
      for (int64_t& product : lanes.result) product >>= 32;
      return;
    }
    default:
      return compute_bits(in, lanes);
  }
}

double math(int function, double a, double b) {
  switch (function) {
    case kInv:
      return 1 / a;
    case kLog:
      return std::log2(a);
    case kExp:
      return std::exp2(a);
    case kRsqrt:
      return 1 / std::sqrt(a);
    case kSin:
      return std::sin(a);
    case kCos:
      return std::cos(a);
    case kInvm:
      return a / b;
    default:
      return std::sqrt(a);
  }
}

template <class T, int N>
void compute(Thread& thread, const Instruction& in, Lanes<T, N>& lanes, uint32_t) {
  switch (in.opcode) {
    case op_add:
      return EACH(a + b);
    case op_mul:
      return EACH(a * b);
    case op_mad:
      return EACH(std::fma(b, c, a));
    case op_rndd:
      return EACH(std::floor(a));
    case op_rndu:
      return EACH(std::ceil(a));
    case op_rndz:
      return EACH(std::trunc(a));
    case op_rnde:
      return EACH(T(__builtin_roundeven(a)));
    case op_frc:
      return EACH(a - std::floor(a));
    case op_math:
      _MM_SET_ROUNDING_MODE(_MM_ROUND_NEAREST);
      EACH(T(math(in.function, a, b)));
      asm volatile("" : "+m"(lanes.result));  // rounded before the mode goes back
      return apply_float_mode(thread);
    default:
      throw Fault("unknown instruction");
  }
}

// Of a NaN and a number, both give the number. -0 is less than 0.
template <class T, int N>
uint32_t where_first_is_extreme(const Instruction& in, const Lanes<T, N>& lanes) {
  uint32_t first = compare_sources(in, lanes);
  if constexpr (std::is_floating_point_v<T>) {
    const bool is_min = in.condition == kLt || in.condition == kLe;
    first = 0;
    for (int l = 0; l < N; ++l) {
      const T a = lanes.source[0][l], b = lanes.source[1][l];
      const bool wins = a == b ? std::signbit(a) == is_min : is_min ? a < b : a > b;
      first |= uint32_t(wins | ((b != b) & (a == a))) << l;
    }
  }
  return first;
}

template <class T, int N>
void saturate(Type type, T (&values)[N]) {
  if constexpr (std::is_floating_point_v<T>) {
    if (is_float(type))  // a conversion to an integer always saturates
      for (T& value : values) value = value > 0 ? std::min<T>(value, 1) : 0;
  } else {
    const int64_t range = int64_t{1} << 8 * bytes_of(type), min = is_signed(type) ? -range / 2 : 0;
    for (T& value : values) value = std::clamp(value, min, min + range - 1);
  }
}

// A condition sees an integer as the destination holds it.
template <class T, int N>
uint32_t result_flags(const Instruction& in, T (&values)[N]) {
  if constexpr (std::is_integral_v<T>) {
    const int unused = 64 - 8 * bytes_of(in.destination.type);
    for (T& value : values) {
      const T top = value << unused;
      const T held = is_signed(in.destination.type) ? top >> unused : uint64_t(top) >> unused;
      value = in.condition == kOverflow        ? held != value
              : is_signed(in.destination.type) ? held
                                               : held != 0;
    }
  }
  return compare_with_zero<N>(in.condition == kOverflow ? kNe : in.condition, values);
}

void set_flags(Thread& thread, const Instruction& in, uint32_t flags, uint32_t enabled) {
  uint8_t* const at = thread.registers + kFlags + in.condition_flag / 8;
  const uint64_t kept = load<uint64_t>(at) & ~(uint64_t{enabled} << in.first_lane);
  store(at, kept | uint64_t{flags & enabled} << in.first_lane);
}

template <class T, int N>
void read_source(Thread& thread, const Operand& source, T (&values)[N]) {
  source.transfer(thread.registers, source, values, 0);
  if (source.absolute)
    for (T& value : values) value = std::abs(value);
  if (source.negate)
    for (T& value : values) value = -value;
  if constexpr (std::is_integral_v<T>)
    if (source.invert)
      for (T& value : values) value = ~value;
}

template <class T, int N>
void execute(Thread& thread, const Instruction& in) {
  // sel's predicate picks a source, and masks nothing.
  const uint32_t enabled = in.opcode == op_sel ? thread.unmasked(in) : thread.enabled(in);
  if (!enabled) return;
  Lanes<T, N> lanes;
  for (int i = 0; i < in.source_count; ++i) read_source(thread, in.sources[i], lanes.source[i]);

  const bool selects = in.opcode == op_sel || in.opcode == op_csel;
  uint32_t flags = 0;
  if (in.opcode == op_mov) {
    EACH(a);
  } else if (in.opcode == op_cmp) {
    flags = compare_sources(in, lanes);
    for (int l = 0; l < N; ++l) lanes.result[l] = -int(flags >> l & 1);
  } else if (in.opcode == op_sel) {
    lanes.select(in.condition ? where_first_is_extreme(in, lanes) : thread.predicate(in));
  } else if (in.opcode == op_csel) {
    lanes.select(compare_with_zero<N>(in.condition, lanes.source[2]));
  } else {
    compute(thread, in, lanes, enabled);
  }

  if (in.saturates) saturate(in.destination.type, lanes.result);
  if (!in.destination.is_null())
    in.destination.transfer(thread.registers, in.destination, lanes.result, enabled);
  if (in.condition && !selects)
    set_flags(thread, in, in.opcode == op_cmp ? flags : result_flags(in, lanes.result), enabled);
  if (in.destination.at == kControl) apply_float_mode(thread);
  if (in.destination.at == kDispatchMask)  // oneDNN widens it, to mask more lanes than it has
    thread.set_active(load<uint32_t>(thread.registers + kDispatchMask) & ~thread.parked);
}

template <class T, int N>
void bind(Instruction& in) {
  in.execute = execute<T, N>;
  in.destination.transfer = writer_of<T, N>(in.destination, in.lanes);
  for (int i = 0; i < in.source_count; ++i)
    in.sources[i].transfer = reader_of<T, N>(in.sources[i], in.lanes);
}

template <class T>
void bind(Instruction& in) {
  if (in.lanes == 1) return bind<T, 1>(in);
  if (in.lanes <= 8) return bind<T, 8>(in);
  in.lanes == 16 ? bind<T, 16>(in) : bind<T, 32>(in);
}

Type integer_like(Type type) { return bytes_of(type) == 2 ? kW : bytes_of(type) == 4 ? kD : kQ; }

}  // namespace

void bind_alu(Instruction& in) {
  Operand& destination = in.destination;
  const auto any_source = [&](auto holds) {
    return std::any_of(in.sources.begin(), in.sources.begin() + in.source_count, holds);
  };
  // A plain copy keeps its bits, whether they are a NaN's or a subnormal's.
  const bool copies = (in.opcode == op_mov || in.opcode == op_sel) && !in.condition &&
                      !in.saturates && !any_source([&](const Operand& source) {
                        return source.type != destination.type || source.negate || source.absolute;
                      });
  if (is_float(destination.type) && (copies || in.opcode == op_cmp)) {
    destination.type = integer_like(destination.type);
    if (copies) in.sources[0].type = in.sources[1].type = destination.type;
  }
  if (in.opcode == op_cmp && !is_signed(destination.type))
    destination.type = Type(destination.type + 1);  // so that true is all ones

  const auto any_operand = [&](auto holds) { return holds(destination) || any_source(holds); };
  if (any_operand([](const Operand& operand) { return operand.type == kDF; })) {
    bind<double>(in);
  } else if (any_operand([](const Operand& operand) { return is_float(operand.type); })) {
    bind<float>(in);
  } else {
    if (in.saturates && bytes_of(destination.type) == 8) throw Fault("unknown instruction");
    bind<int64_t>(in);
  }
}

}  // namespace card
