#pragma once

#include "data/batch_loader.h"
#include "worker/control/request_agreement.h"
#include "worker/policy/policy_stepper.h"
#include "worker/ready_rank.h"
#include "worker/step_tracer.h"
#include "worker/validation.h"

namespace lockstep {

// Takes a rank's steps, and validates, reports and saves as the job says.
// Ownership: borrows all that `ready` names.
class TrainingLoop {
 public:
  // Where earlier attempts have left the job.
  struct Past {
    int step = 0;
    bool owes_validation = false;  // A stop cut short that step's.
    ValidationHistory validations;
  };

  TrainingLoop(const ReadyRank& ready, Past past);

  static bool ValidatesAfter(int step, const v1::JobSpec& spec,
                             const JobInputs& inputs);

  // Returns the last step that it took: the job's last, unless a rank was asked
  // to stop or the job ran out of patience.
  absl::StatusOr<int> Run();

  // Whether a stop cut short the validation of that step.
  bool owes_validation() const { return owes_validation_; }

  bool IsOutOfPatience() const;

  // Whether this rank has something to tell the others after the step. The
  // trainer asks on a stream's thread.
  bool VotesToGather() const;

 private:
  Requests OwnRequests() const;
  absl::Status AgreeOnRequestsIf(bool voted);
  bool stopping() const { return requests_.agreed().stop; }
  absl::StatusOr<bool> AwaitRollouts();
  absl::StatusOr<v1::StepMetrics> Step(std::optional<BatchLoader>& loader);
  absl::StatusOr<StepResult> TrainOnBatch(BatchLoader& loader,
                                          v1::StepMetrics& metrics);
  absl::StatusOr<StepResult> TrainOnRollouts(v1::StepMetrics& metrics);
  absl::StatusOr<StepResult> TakeFiniteStep(
      const std::function<absl::StatusOr<StepResult>()>& train);
  absl::StatusOr<std::optional<ValidationScore>> Validate();
  absl::Status RedoValidation();
  absl::Status ValidateAtStart();
  void Remember(const ValidationScore& score);
  void ReportBest();
  bool IsDueToSave() const;
  absl::Status WatchOutput();
  absl::Status Save(bool last);

  const ReadyRank ready_;
  const v1::JobSpec& spec_;
  const int rank_;
  const int workers_;
  const bool scaled_;
  const JobInputs& inputs_;
  const int total_steps_;
  Device& device_;
  Trainer& trainer_;
  CheckpointSaver& saver_;
  CoordinatorLink& link_;
  const OutputFolder* const output_;
  MetricsFile* const metrics_file_;
  StepTracer tracer_;
  RequestAgreement requests_;
  std::optional<Validation> validation_;
  std::unique_ptr<PolicyStepper> policy_;  // In place of a BatchLoader.
  int step_;                               // The last that began.
  int saved_step_;  // The last whose save began, or that it resumed from.
  bool owes_validation_;
  ValidationHistory validations_;                  // The same on every rank.
  std::optional<double> initial_validation_loss_;  // Until it is reported.
  // These two are since the last step ended.
  double checkpoint_seconds_ = 0;
  double validation_seconds_ = 0;
  Stopwatch since_step_;
  Stopwatch since_save_;
  Stopwatch since_watch_;
};

}  // namespace lockstep
