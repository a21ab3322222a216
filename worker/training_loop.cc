#include "worker/training_loop.h"

#include <cmath>

#include "base/signals.h"
#include "config/defaults.h"
#include "proto/policy_job.h"
#include "worker/engine/update/schedule.h"

namespace lockstep {
namespace {

// No model needs a scale this small: gradients that overflow even so are
// broken.
constexpr double kLeastLossScale = 0x1p-14;
constexpr int kTriesOfAStep = 3;

// `when` is a CheckpointSpec or an EvaluationSpec.
template <typename When>
bool IsDue(int step, const When& when, const JobInputs& inputs) {
  if (when.every_steps() > 0 && step % when.every_steps() == 0) return true;
  if (when.every_epochs() == 0) return false;
  const double interval =
      when.every_epochs() * static_cast<double>(inputs.data.train->size());
  // Rounded to whole sequences, as the length of a job in epochs is.
  const auto intervals_in = [&](int64_t sequences) {
    return std::floor((static_cast<double>(sequences) + 0.5) / interval);
  };
  const Range taken = inputs.length.PositionsOf(step);
  return intervals_in(taken.end) > intervals_in(taken.begin);
}

void Report(const StepTimes& times, v1::StepMetrics& metrics) {
  metrics.set_forward_seconds(times.forward_seconds);
  metrics.set_backward_seconds(times.backward_seconds);
  metrics.set_optimizer_seconds(times.optimizer_seconds);
  metrics.set_exposed_communication_seconds(
      times.exposed_communication_seconds);
  metrics.set_communication_seconds(times.communication_seconds);
  metrics.set_communication_bytes(
      static_cast<double>(times.communication_bytes));
}

}  // namespace

TrainingLoop::TrainingLoop(const ReadyRank& ready, Past past)
    : ready_(ready),
      spec_(ready.task.job().spec()),
      rank_(ready.task.id().rank()),
      workers_(spec_.resources().workers()),
      scaled_(spec_.training().precision() == v1::TrainingSpec::PRECISION_FP16),
      inputs_(ready.inputs),
      total_steps_(inputs_.length.steps()),
      device_(ready.device),
      trainer_(ready.trainer),
      saver_(ready.saver),
      link_(ready.link),
      output_(ready.output),
      metrics_file_(ready.metrics_file),
      tracer_(trainer_, link_),
      requests_([this](const RankStatus& own) {
        return trainer_.exchange().AllGather(own);
      }),
      step_(past.step),
      saved_step_(past.step),
      owes_validation_(past.owes_validation),
      validations_(std::move(past.validations)) {}

bool TrainingLoop::ValidatesAfter(int step, const v1::JobSpec& spec,
                                  const JobInputs& inputs) {
  return inputs.data.validation && step > 0 &&
         (step == inputs.length.steps() ||
          IsDue(step, spec.evaluation(), inputs));
}

bool TrainingLoop::IsOutOfPatience() const {
  return spec_.evaluation().has_patience() &&
         validations_.SinceBest() >= spec_.evaluation().patience();
}

bool TrainingLoop::IsDueToSave() const {
  if (requests_.agreed().save || IsDue(step_, spec_.checkpoint(), inputs_))
    return true;
  if (!validations_.losses().contains(step_)) return false;
  // A better step whose save failed must not keep this one from being saved.
  ValidationHistory candidates = validations_;
  for (const int step : saver_.dropped_steps()) candidates.Remove(step);
  return candidates.IsAmongBest(step_, BestStepsKept(spec_));
}

absl::StatusOr<int> TrainingLoop::Run() {
  const int64_t batch_tokens = trainer_.batch_tokens();
  ASSIGN_OR_RETURN(
      const Memory ring,
      device_.AllocateStaging(BatchLoader::StagingBytes(batch_tokens)));
  if (inputs_.data.validation) {
    ASSIGN_OR_RETURN(Validation validation,
                     Validation::Create(spec_, rank_, *inputs_.data.validation,
                                        trainer_, device_));
    validation_.emplace(std::move(validation));
  }
  std::optional<BatchLoader> loader;
  if (TakesRollouts(spec_)) {
    ASSIGN_OR_RETURN(policy_, PolicyStepper::Create(ready_));
  } else {
    loader.emplace(Range{step_ + 1, total_steps_ + 1}, batch_tokens, ring.get(),
                   [&](int64_t step, const SequenceArrays& out) {
                     const Workload& work = trainer_.work();
                     return inputs_.data.train->ReadBatch(
                         inputs_.length.PositionsOf(step),
                         work.DataRankOf(rank_), work.data_ranks(), out);
                   });
  }
  ReportBest();
  if (owes_validation_) RETURN_IF_ERROR(RedoValidation());
  if (spec_.evaluation().at_start() && step_ == spec_.branch_from().step())
    RETURN_IF_ERROR(ValidateAtStart());
  since_step_.Lap();
  since_save_.Lap();
  for (bool ended = step_ >= total_steps_ || IsOutOfPatience();
       !ended && !stopping();) {
    if (policy_) {
      ASSIGN_OR_RETURN(const bool have_come, AwaitRollouts());
      if (!have_come) break;
    }
    if (requests_.agreed().trace) {
      RETURN_IF_ERROR(tracer_.Start());
      requests_.NoteTraceBegun();
    }
    tracer_.BeginStep(++step_);
    ASSIGN_OR_RETURN(v1::StepMetrics metrics, Step(loader));
    if (const auto loss = std::exchange(initial_validation_loss_, {}))
      metrics.set_initial_validation_loss(*loss);
    ended = step_ == total_steps_;
    if (ValidatesAfter(step_, spec_, inputs_)) {
      ASSIGN_OR_RETURN(std::optional<ValidationScore> score, Validate());
      if (score) {
        score->AddTo(metrics);
        Remember(*score);
      }
      ended = ended || IsOutOfPatience();
    }
    link_.ReportStep(metrics);
    if (metrics_file_) RETURN_IF_ERROR(metrics_file_->Append(metrics));
    if (policy_) RETURN_IF_ERROR(policy_->Answer(metrics));
    if (ended || stopping() || IsDueToSave())
      RETURN_IF_ERROR(Save(/*last=*/ended || stopping()));
    RETURN_IF_ERROR(WatchOutput());
    tracer_.EndStep();
  }
  tracer_.Finish();
  return step_;
}

bool TrainingLoop::VotesToGather() const {
  return requests_.HasNew(OwnRequests()) || saver_.has_new_status();
}

// Rank 0's clock alone says when a save is due.
Requests TrainingLoop::OwnRequests() const {
  const double minutes = spec_.checkpoint().every_minutes();
  return {.stop = StopSignalPending(),
          .save = rank_ == 0 && minutes > 0 &&
                  since_save_.Seconds() >= 60 * minutes,
          .trace = tracer_.wants_to_start()};
}

absl::Status TrainingLoop::AgreeOnRequestsIf(bool voted) {
  if (!voted) return absl::OkStatus();
  const StepTracer::HostSpan stalled(tracer_, "agree on requests");
  ASSIGN_OR_RETURN(
      const std::vector<SaveStatus> saves,
      requests_.AgreeOnRequests({OwnRequests(), saver_.TakeStatus()}));
  RETURN_IF_ERROR(saver_.Advance(saves));
  checkpoint_seconds_ += stalled.Seconds();
  return absl::OkStatus();
}

// If the ranks agree to stop first, it saves and returns false.
absl::StatusOr<bool> TrainingLoop::AwaitRollouts() {
  const PolicyStepper::Gathering gathering{
      .votes = [this] { return VotesToGather(); },
      .agree = [this](bool voted) -> absl::StatusOr<bool> {
        RETURN_IF_ERROR(AgreeOnRequestsIf(voted));
        RETURN_IF_ERROR(WatchOutput());
        return !stopping();
      }};
  ASSIGN_OR_RETURN(const bool have_come,
                   policy_->AwaitRollouts(step_ + 1, gathering));
  if (have_come) return true;
  link_.Enter(internal::Progress::AGREEING);
  RETURN_IF_ERROR(saver_.Finish());
  if (step_ > saved_step_ ||
      std::ranges::count(saver_.dropped_steps(), step_) > 0)
    RETURN_IF_ERROR(Save(/*last=*/true));
  return false;
}

absl::StatusOr<v1::StepMetrics> TrainingLoop::Step(
    std::optional<BatchLoader>& loader) {
  const StepTracer::HostSpan stepping(tracer_, "step");
  v1::StepMetrics metrics;
  metrics.set_step(step_);
  metrics.set_learning_rate(
      spec_.optimizer().adamw().learning_rate() *
      ScheduleFactor(spec_.schedule(), step_, total_steps_));
  ASSIGN_OR_RETURN(const StepResult result, loader
                                                ? TrainOnBatch(*loader, metrics)
                                                : TrainOnRollouts(metrics));
  RETURN_IF_ERROR(AgreeOnRequestsIf(result.stop));
  metrics.set_loss(result.loss);
  if (!result.skipped) metrics.set_grad_norm(result.grad_norm);
  metrics.set_validation_data(inputs_.data.validation_fingerprint);
  metrics.set_workers(workers_);
  metrics.set_step_seconds(since_step_.Lap());
  metrics.set_checkpoint_seconds(std::exchange(checkpoint_seconds_, 0));
  metrics.set_validation_seconds(std::exchange(validation_seconds_, 0));
  metrics.set_tokens_per_second(metrics.tokens() / metrics.step_seconds());
  Report(result.times, metrics);
  metrics.MergeFrom(result.metrics);
  if (trainer_.work().has_pairs)
    metrics.set_pair_tokens(metrics.input_tokens());
  if (scaled_) metrics.set_loss_scale(result.loss_scale);
  if (scaled_ || policy_) metrics.set_skipped(result.skipped);
  return metrics;
}

absl::StatusOr<StepResult> TrainingLoop::TrainOnBatch(
    BatchLoader& loader, v1::StepMetrics& metrics) {
  const Stopwatch training;
  link_.BeginBatch();
  Batch batch;
  {
    const StepTracer::HostSpan waiting(tracer_, "wait for data");
    ASSIGN_OR_RETURN(batch, loader.Next());
    metrics.set_data_wait_seconds(waiting.Seconds());
  }
  metrics.set_tokens(static_cast<int>(batch.trained_tokens));
  metrics.set_input_tokens(static_cast<int>(batch.input_tokens));
  ASSIGN_OR_RETURN(StepResult result, TakeFiniteStep([&] {
                     return trainer_.Step(batch, metrics.learning_rate());
                   }));
  link_.NoteStepSeconds(training.Seconds());
  return result;
}

absl::StatusOr<StepResult> TrainingLoop::TrainOnRollouts(
    v1::StepMetrics& metrics) {
  ASSIGN_OR_RETURN(StepResult result, TakeFiniteStep([&] {
                     return policy_->Train(metrics.learning_rate());
                   }));
  const StepTracer::HostSpan publishing(tracer_, "publish weights");
  RETURN_IF_ERROR(policy_->Publish(metrics));
  return result;
}

// Gradients that are not finite change nothing, on any rank, so the step can
// be taken again. A fault of the hardware then leaves no trace.
absl::StatusOr<StepResult> TrainingLoop::TakeFiniteStep(
    const std::function<absl::StatusOr<StepResult>()>& train) {
  StepResult result;
  for (int tries = 1; tries <= kTriesOfAStep; ++tries) {
    ASSIGN_OR_RETURN(result, train());
    const bool overflow_is_normal =
        scaled_ && result.loss_scale > kLeastLossScale;
    if (std::isfinite(result.loss) && (!result.skipped || overflow_is_normal)) {
      if (tries > 1 && rank_ == 0) {
        link_.Notify(fmt::format(
            "Step {} gave NaN or infinity, and was sound on try {}. If this "
            "recurs, check the hardware.",
            step_, tries));
      }
      return result;
    }
    // Under FP16 the loss scale has moved, so the try would not be the same.
    if (scaled_ || !result.skipped) break;
  }
  // Its rollouts are stored, so every later attempt would fail here too.
  if (policy_) {
    if (rank_ == 0 && result.skipped) {
      link_.Notify(fmt::format(
          "Step {} has a gradient that is NaN or infinite, so it changes "
          "nothing. Check its rollouts' logprobs and advantages.",
          step_));
    }
    return result;
  }
  link_.Enter(internal::Progress::AGREEING);
  saver_.Finish().IgnoreError();
  return FailedPrecondition(
      "The {} is NaN or infinite at step {}, so the job stops without saving "
      "that step. {}{}",
      std::isfinite(result.loss) ? "gradient" : "loss", step_,
      step_ == 1 ? "Check the model's weights"
                 : "Lower optimizer.adamw.learning_rate or add warm-up, with "
                   "a new output_dir",
      scaled_ ? ", or use bf16." : ".");
}

// A request to stop abandons it, since there may be only seconds left to save.
// The next attempt then begins with it.
absl::StatusOr<std::optional<ValidationScore>> TrainingLoop::Validate() {
  owes_validation_ = true;
  if (stopping()) return std::nullopt;
  const StepTracer::HostSpan validating(tracer_, "validation");
  ASSIGN_OR_RETURN(std::optional<ValidationScore> score,
                   validation_->Run([&] { link_.BeginBatch(); },
                                    [&](bool voted) -> absl::StatusOr<bool> {
                                      RETURN_IF_ERROR(AgreeOnRequestsIf(voted));
                                      return !stopping();
                                    }));
  owes_validation_ = !score && stopping();
  // The ranks have gathered only inside it since the step ended.
  validation_seconds_ = validating.Seconds() - checkpoint_seconds_;
  return score;
}

absl::Status TrainingLoop::RedoValidation() {
  ASSIGN_OR_RETURN(std::optional<ValidationScore> score, Validate());
  validation_seconds_ = checkpoint_seconds_ = 0;
  if (score) Remember(*score);
  if (!score || metrics_file_ == nullptr) return absl::OkStatus();
  link_.ReportLateValidation(score->loss);
  v1::StepMetrics late;
  score->AddTo(late);
  late.set_validation_data(inputs_.data.validation_fingerprint);
  return metrics_file_->AddValidation(late);
}

absl::Status TrainingLoop::ValidateAtStart() {
  ASSIGN_OR_RETURN(std::optional<ValidationScore> score, Validate());
  validation_seconds_ = checkpoint_seconds_ = 0;
  if (stopping()) return absl::CancelledError("Stopped before any step.");
  if (score) initial_validation_loss_ = score->loss;
  return absl::OkStatus();
}

void TrainingLoop::Remember(const ValidationScore& score) {
  validations_.Add(step_, score.loss);
  if (validations_.SinceBest() == 0) ReportBest();
}

void TrainingLoop::ReportBest() {
  if (rank_ != 0 || !validation_) return;
  const auto best = validations_.Best().value_or(ValidationHistory::Entry());
  link_.ReportBest(best.step, best.loss);
}

// A job whose folder is gone would otherwise train on until its next save.
absl::Status TrainingLoop::WatchOutput() {
  if (output_ == nullptr || since_watch_.Seconds() < 1) return absl::OkStatus();
  since_watch_.Lap();
  return output_->WatchClaim();
}

absl::Status TrainingLoop::Save(bool last) {
  link_.Enter(internal::Progress::AGREEING);
  const StepTracer::HostSpan stalled(tracer_, "checkpoint");
  RETURN_IF_ERROR(last ? saver_.SaveLast(step_) : saver_.Begin(step_));
  checkpoint_seconds_ += stalled.Seconds();
  saved_step_ = step_;
  requests_.NoteSaveBegun();
  since_save_.Lap();
  return absl::OkStatus();
}

}  // namespace lockstep
