#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace lockstep {

struct TraceProposal {
  int64_t request_id = 0;
  int32_t steps = 0;  // 0 from a rank that holds no request.

  bool operator==(const TraceProposal&) const = default;
};

// One rank's requests for a trace. A request need reach only one rank, and is
// traced once, by all of them.
class TraceQueue {
 public:
  static constexpr int kMostSteps = 100;

  // Ignores a request that arrives after the gang has begun on it.
  void Add(int64_t request_id, int32_t steps);
  bool empty() const { return waiting_.empty(); }

  // This rank's oldest request, if any.
  TraceProposal Propose() const;
  // Takes the lowest rank's proposal. `proposals` is by rank, and not all may
  // be empty.
  TraceProposal Choose(std::span<const TraceProposal> proposals);

 private:
  std::vector<TraceProposal> waiting_;
  std::vector<int64_t> begun_ids_;
};

}  // namespace lockstep
