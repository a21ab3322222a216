#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "data/rollouts/rollout_packer.h"
#include "worker/policy/rollout_inbox.h"
#include "worker/policy/weight_publisher.h"

namespace lockstep {

// What a policy job's step has in place of reading a batch: waiting for its
// rollouts, training on them in parts, and answering their sender. All ranks
// make the same calls. Ownership: borrows all that `ready` names.
class PolicyStepper {
 public:
  // How the ranks stay in touch while they wait.
  struct Gathering {
    std::function<bool()> votes;
    // Gets whether any rank voted, and returns whether to go on waiting.
    std::function<absl::StatusOr<bool>(bool voted)> agree;
  };

  static absl::StatusOr<std::unique_ptr<PolicyStepper>> Create(
      const ReadyRank& ready);

  // False if the ranks stopped waiting first.
  absl::StatusOr<bool> AwaitRollouts(int step, const Gathering& gathering);

  absl::StatusOr<StepResult> Train(double learning_rate);

  // Publishes the weights, unless the step is a replay, and adds to `metrics`
  // what only this class knows.
  absl::Status Publish(v1::StepMetrics& metrics);
  // A replay leaves the first answer as it is.
  absl::Status Answer(const v1::StepMetrics& metrics);

 private:
  PolicyStepper(const ReadyRank& ready, const RolloutPacker::Options& packing,
                Memory staging);

  absl::StatusOr<bool> AwaitStored(int step, const Gathering& gathering);

  const ReadyRank ready_;
  const v1::JobSpec& spec_;
  const RolloutPacker::Options packing_;
  const Memory staging_;
  WeightPublisher publisher_;
  std::optional<RolloutInbox> inbox_;  // Rank 0 alone has it.
  // The rest are the current step's.
  internal::StoredRollouts stored_;
  std::optional<RolloutPacker> packer_;
  bool is_replay_ = false;
  double waited_seconds_ = 0;
};

}  // namespace lockstep
