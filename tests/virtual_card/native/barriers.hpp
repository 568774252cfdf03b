// A work-group's barriers, after NBARRIER.md in IGC's documentation/visa. The plain barrier is
// number 0. Signalling and waiting are separate instructions, so each barrier is a split one.
#pragma once
#include <array>

#include "card.hpp"

namespace card {

inline constexpr int kBarriers = 32;

// One thread's.
struct BarrierProgress {
  std::array<uint32_t, kBarriers> awaited{};  // the phase that its last signal belongs to
  uint32_t arrivals = 0, departures = 0;
};

class Barriers {
 public:
  // `word` is the message's third, as ngen_pseudo.hpp in oneDNN builds it.
  void signal(uint32_t word, int threads_in_group, BarrierProgress& thread) {
    enum Role { kBoth, kProducer, kConsumer };
    const uint32_t id = field(word, 4, 0), role = field(word, 15, 14);
    const int producers = field(word, 23, 16), consumers = field(word, 31, 24);
    Barrier& barrier = barriers_[id];
    if (!has_passed(id, thread)) throw Fault("a thread signals a barrier twice in one phase");
    all_were_whole_ &= id == 0 && role == kBoth && producers == threads_in_group;
    if (role != kProducer) thread.awaited[id] = barrier.phase + 1;
    ++thread.arrivals;
    barrier.producers += role != kConsumer;
    barrier.consumers += role != kProducer;
    if (barrier.producers >= producers && barrier.consumers >= consumers)
      barrier = {barrier.phase + 1};
  }

  bool has_passed(int id, const BarrierProgress& thread) const {
    return barriers_[id].phase >= thread.awaited[id];
  }

  // Only then does a count of barriers order all threads' accesses.
  bool all_were_whole() const { return all_were_whole_; }

 private:
  struct Barrier {
    uint32_t phase = 0;
    int producers = 0, consumers = 0;
  };
  std::array<Barrier, kBarriers> barriers_;
  bool all_were_whole_ = true;
};

}  // namespace card
