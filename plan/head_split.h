// How the workers that share a sequence divide the work that needs all of it.
#pragma once

#include <cstdint>

#include "model/description.h"
#include "plan/workload.h"

namespace lockstep {

// Cuts heads into equal parts, which the workers take in rounds. A part is
// whole groups of the heads that share a key head, or lies within one. So any
// counts work, and every worker runs ops of one shape.
class HeadSplit {
 public:
  // The largest parts, of at most `most_heads`, that leave little time idle.
  HeadSplit(int64_t heads, int64_t key_heads, int workers, int64_t most_heads);
  // Long sequences get smaller parts, which bounds the exchange's memory.
  static HeadSplit ForAttention(int64_t heads, int64_t key_heads,
                                int64_t head_size, const Workload& work);
  static HeadSplit ForDelta(const GatedDeltaSpec& spec, const Workload& work) {
    return ForAttention(spec.value_heads, spec.key_heads, spec.value_size,
                        work);
  }
  // The balance loss is a sum over experts, which stand for heads.
  static HeadSplit ForExperts(int64_t experts, const Workload& work) {
    return {experts, experts, work.context_parallel, experts};
  }

  int64_t heads() const { return heads_; }
  int64_t key_heads() const { return heads_ / group_; }
  int64_t heads_of_part() const { return part_; }
  int64_t key_heads_of_part() const { return CeilDiv(part_, group_); }
  int64_t rounds() const { return CeilDiv(heads_ / part_, workers_); }

  // Both are empty for a worker that the last round has nothing for.
  Range HeadsOf(int64_t round, int worker) const;
  Range KeyHeadsOf(int64_t round, int worker) const;
  // Whether an earlier part has its key head too.
  bool RepeatsKeyHead(int64_t round, int worker) const {
    return HeadsOf(round, worker).begin % group_ != 0;
  }

 private:
  int64_t heads_;
  int64_t group_;
  int workers_;
  int64_t part_ = 1;
};

inline constexpr int64_t kExchangeAlignment = 256;

// The most that one round of any of the model's layers holds at once.
int64_t ExchangeRoomBytes(const ModelDescription& model, const Workload& work,
                          bool has_backward);

}  // namespace lockstep
