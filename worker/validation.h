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
  void AddTo(v1::StepMetrics& metrics) const {
    metrics.set_validation_loss(loss);
    metrics.mutable_validation_losses()->insert(by_source.begin(),
                                                by_source.end());
    metrics.MergeFrom(of_objective);
  }

  double loss = 0;
  v1::StepMetrics of_objective;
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
