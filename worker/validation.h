#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "data/dataset.h"
#include "lockstep/v1/job.pb.h"
#include "worker/engine/trainer.h"

namespace lockstep {

struct ValidationScore {
  // Means over the pairs.
  struct Pairs {
    double reward_accuracy = 0;
    double reward_margin = 0;
    double chosen_logprob = 0;
    double rejected_logprob = 0;
  };

  void AddTo(v1::StepMetrics& metrics) const {
    metrics.set_validation_loss(loss);
    metrics.mutable_validation_losses()->insert(by_source.begin(),
                                                by_source.end());
    if (!pairs) return;
    metrics.set_validation_reward_accuracy(pairs->reward_accuracy);
    metrics.set_validation_reward_margin(pairs->reward_margin);
    metrics.set_validation_chosen_logprob(pairs->chosen_logprob);
    metrics.set_validation_rejected_logprob(pairs->rejected_logprob);
  }

  double loss = 0;
  std::optional<Pairs> pairs;               // Under DPO.
  std::map<std::string, double> by_source;  // Where there are several.
};

// Scores a job's validation data. All ranks must run it together.
// Ownership: borrows the spec, the data and the trainer.
class Validation {
 public:
  // Told whether any rank voted to gather, and says whether to go on.
  using AfterBatch = std::function<absl::StatusOr<bool>(bool voted)>;

  static absl::StatusOr<Validation> Create(const v1::JobSpec& spec, int rank,
                                           const Dataset& dataset,
                                           Trainer& trainer, Device& device);

  // None if it was abandoned, or the data trains no token.
  absl::StatusOr<std::optional<ValidationScore>> Run(
      const std::function<void()>& before_batch, const AfterBatch& after_batch);

 private:
  Validation(const v1::JobSpec& spec, int rank, const Dataset& dataset,
             Trainer& trainer, Memory staging)
      : spec_(spec),
        rank_(rank),
        dataset_(dataset),
        trainer_(trainer),
        staging_(std::move(staging)) {}

  const v1::JobSpec& spec_;
  const int rank_;
  const Dataset& dataset_;
  Trainer& trainer_;
  Memory staging_;
};

}  // namespace lockstep
