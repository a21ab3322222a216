#pragma once

#include <map>
#include <optional>
#include <string>

#include "lockstep/internal/worker_report.pb.h"
#include "server/cluster/policy.h"

namespace lockstep {

// Times one gang's progress from outside. It judges only up to the moment at
// which it last heard of every rank, so a silent node is left to its lease.
class HangDetector {
 public:
  struct Hang {
    std::optional<int> rank;
    // To follow "Rank 1 on a", or a sentence if no rank stands out.
    std::string description;
  };

  void Add(int rank, Seconds now);
  void Remove(int rank) { ranks_.erase(rank); }
  void Hear(int rank, const internal::Progress& progress, Seconds now);

  // `patience` is Policy::hang. Slower phases get multiples of it.
  std::optional<Hang> Check(Seconds patience) const;

 private:
  struct Rank {
    internal::Progress progress;
    Seconds heard_at;
    Seconds beat_at;
  };

  Hang Blame(Seconds stalled) const;

  std::map<int, Rank> ranks_;
  Seconds moved_at_{};  // When any rank last got further.
};

}  // namespace lockstep
