#include "worker/control/trace_queue.h"

#include <algorithm>

namespace lockstep {

void TraceQueue::Add(int64_t request_id, int32_t steps) {
  if (std::ranges::count(begun_ids_, request_id) == 0)
    waiting_.push_back({request_id, std::clamp(steps, 1, kMostSteps)});
}

TraceProposal TraceQueue::Propose() const {
  return empty() ? TraceProposal() : waiting_.front();
}

TraceProposal TraceQueue::Choose(std::span<const TraceProposal> proposals) {
  const TraceProposal chosen = *std::ranges::find_if(
      proposals, [](const TraceProposal& one) { return one.steps > 0; });
  begun_ids_.push_back(chosen.request_id);
  std::erase_if(waiting_, [&](const TraceProposal& waiting) {
    return waiting.request_id == chosen.request_id;
  });
  return chosen;
}

}  // namespace lockstep
