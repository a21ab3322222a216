#pragma once

#include <functional>
#include <optional>

#include "data/dataset.h"
#include "worker/engine/trainer.h"

namespace lockstep {

// Scores a job's validation data. All ranks must run it together.
// Ownership: borrows the spec, the data and the trainer.
class Validation {
 public:
  // Told whether any rank voted to confer, and says whether to go on.
  using AfterBatch = std::function<absl::StatusOr<bool>(bool voted)>;

  static absl::StatusOr<Validation> Create(const v1::JobSpec& spec, int rank,
                                           const Dataset& dataset,
                                           Trainer& trainer, Device& device);

  // The mean loss; none if it was abandoned, or the data trains no token.
  absl::StatusOr<std::optional<double>> Run(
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
