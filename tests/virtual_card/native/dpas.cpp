// The matrix instruction, after DPAS.md in IGC's documentation/visa/instructions.
//
// Its sources are the sums, b and a. Each of b's 8 registers holds a word of k for every lane, and
// each row of a is 8 words. A card does not say in which order it adds floats. Here k ascends.
#include "operands.hpp"
#include "thread.hpp"

namespace card {
namespace {

template <class A, class B, int N>
void multiply(Thread& thread, const Instruction& in, const uint8_t* rows_of_a) {
  using Sum = std::conditional_t<sizeof(A) == 1, int32_t, float>;
  typedef Sum Row __attribute__((vector_size(4 * N), aligned(4)));
  constexpr int kPerWord = 4 / sizeof(A), kDepth = 8 * kPerWord, kMaxRows = 8;
  ++thread.group->counts.dpas;
  if (!thread.unmasked(in)) return;
  const int rows = in.function;
  const auto source = [&](int i) { return thread.registers + in.sources[i].at; };

  Sum a[kMaxRows * kDepth];
  for (int i = 0; i < kMaxRows * kDepth; ++i)
    a[i] = convert<Sum>(load<A>(rows_of_a + i * sizeof(A)));
  Row sums[kMaxRows] = {};
  if (!in.sources[0].is_null()) std::memcpy(sums, source(0), rows * sizeof(Row));

  const uint32_t mode = _mm_getcsr();
  _mm_setcsr(_MM_MASK_MASK);  // cr0 does not apply
  for (int k = 0; k < kDepth; ++k) {
    const uint32_t* const words = reinterpret_cast<uint32_t*>(source(1)) + k / kPerWord * N;
    Sum column[N];
    for (int l = 0; l < N; ++l)
      column[l] = convert<Sum>(bit_cast<B>(words[l] >> k % kPerWord * 8 * sizeof(B)));
    const Row b = *reinterpret_cast<Row*>(column);
    for (int row = 0; row < kMaxRows; ++row) sums[row] += a[row * kDepth + k] * b;
  }
  std::memcpy(thread.registers + in.destination.at, sums, rows * sizeof(Row));
  _mm_setcsr(mode);
}

template <class A, class B, int N, bool IsWide>
void execute(Thread& thread, const Instruction& in) {
  const uint8_t* const own = thread.registers + in.sources[2].at;
  if constexpr (!IsWide) return multiply<A, B, N>(thread, in, own);

  // DPASW.md: the even thread of a pair has the first half of the rows, and the odd one the rest.
  if (!thread.partner) throw Fault("a dpasw needs an even number of threads");
  using Rows = Thread::HalfOfRows;
  if (!thread.has_shared_rows) thread.partner->partners_rows.push_back(load<Rows>(own));
  if ((thread.has_shared_rows = thread.partners_rows.empty())) return thread.wait();
  const uint8_t* const theirs = thread.partners_rows.front().data();
  uint8_t rows[2 * sizeof(Rows)];
  const bool is_odd = thread.index % 2;
  std::memcpy(rows, is_odd ? theirs : own, sizeof(Rows));
  std::memcpy(rows + (in.function + 1) / 2 * 32, is_odd ? own : theirs, sizeof(Rows));
  thread.partners_rows.pop_front();
  multiply<A, B, N>(thread, in, rows);
}

template <int N, bool IsWide>
void bind(Instruction& in) {
  const Type b = in.sources[1].type, a = in.sources[2].type;
  if (a == kBF && b == kBF) in.execute = execute<BFloat, BFloat, N, IsWide>;
  if (a == kHF && b == kHF) in.execute = execute<Half, Half, N, IsWide>;
  if (a == kB && b == kB) in.execute = execute<int8_t, int8_t, N, IsWide>;
  if (a == kB && b == kUB) in.execute = execute<int8_t, uint8_t, N, IsWide>;
  if (a == kUB && b == kB) in.execute = execute<uint8_t, int8_t, N, IsWide>;
  if (a == kUB && b == kUB) in.execute = execute<uint8_t, uint8_t, N, IsWide>;
}

}  // namespace

void bind_dpas(Instruction& in, bool is_wide) {
  if (in.lanes == 8) is_wide ? bind<8, true>(in) : bind<8, false>(in);
  if (in.lanes == 16 && !is_wide) bind<16, false>(in);
  const bool has_wide_sums =
      bytes_of(in.destination.type) == 4 && bytes_of(in.sources[0].type) == 4;
  if (!in.execute || !has_wide_sums || 4 * in.lanes != hardware().register_bytes)
    throw Fault("unknown instruction");
}

}  // namespace card
