#pragma once

#include <string>
#include <vector>

#include "worker/ready_rank.h"

namespace lockstep {

// Writes the weights after each step where a sampler can load them.
// Ownership: borrows all that `ready` names.
class WeightPublisher {
 public:
  explicit WeightPublisher(const ReadyRank& ready) : ready_(ready) {}

  // All ranks call it together. On rank 0 the step's folder is then whole.
  absl::Status Publish(int step);

  // On rank 0: removes all but the newest that the job keeps.
  absl::Status Prune(int step) const;

 private:
  // Both give the trained parameters on rank 0, and nothing on the others.
  absl::StatusOr<ParameterSource> CopyToHost();
  absl::StatusOr<ParameterSource> GatherThrough(
      const std::string& folder) const;

  absl::Status Write(int step, const ParameterSource& trained) const;

  const ReadyRank ready_;
  std::vector<float> copy_;  // Kept, since new pages are slow to get.
};

}  // namespace lockstep
