#pragma once

#include <chrono>
#include <string>

#include "data/rollouts/rollout.h"
#include "lockstep/internal/policy_steps.pb.h"
#include "worker/coordinator_link.h"
#include "worker/storage/output_folder.h"

namespace lockstep {

// Fetches each step's rollouts from the coordinator into the output folder.
// Only rank 0 has one. Ownership: borrows its arguments.
class RolloutInbox {
 public:
  RolloutInbox(const OutputFolder& output, CoordinatorLink& link)
      : output_(output), link_(link) {}

  // Whether an earlier attempt has stored them.
  // Errors: DATA_LOSS if it took the step, and they are gone.
  absl::StatusOr<bool> Holds(int step) const;

  // Whether they are on disk. After `limit` it returns false, and the next call
  // goes on from there.
  absl::StatusOr<bool> Fetch(int step, std::chrono::milliseconds limit);

  // Whether the last Fetch got some of them.
  bool is_receiving() const { return is_receiving_; }

  // Removes those that no kept checkpoint would replay.
  absl::Status Prune() const;

 private:
  void Request(int step);
  absl::Status Store(int step);

  const OutputFolder& output_;
  CoordinatorLink& link_;
  uint64_t call_ = 0;
  std::string bytes_;
  bool is_receiving_ = false;
};

// Any rank may read them, once rank 0 holds them.
absl::StatusOr<internal::StoredRollouts> ReadStoredRollouts(
    const std::string& output_dir, int step, RolloutLimits limits);

}  // namespace lockstep
