#include "worker/attempt.h"

#include <cmath>
#include <thread>

#include "base/logging.h"
#include "base/signals.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "base/units.h"
#include "config/spec_fields.h"
#include "data/batch_loader.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/checkpoint/hf_export.h"
#include "worker/checkpoint/job_identity.h"
#include "worker/checkpoint/metrics_file.h"
#include "worker/checkpoint/output_folder.h"
#include "worker/coordinator_link.h"
#include "worker/job_inputs.h"
#include "worker/optimizer/schedule.h"

namespace lockstep {
namespace {

using internal::WorkerOutcome;

// No model needs a scale this small: gradients that overflow even so are
// broken.
constexpr double kLeastLossScale = 0x1p-14;

bool IsDue(int step, int every_steps) {
  return every_steps > 0 && step % every_steps == 0;
}

class Attempt {
 public:
  Attempt(const internal::TrainTask& task, Backend& backend)
      : task_(task),
        spec_(task.job().spec()),
        rank_(task.id().rank()),
        workers_(spec_.resources().workers()),
        scaled_(spec_.training().precision() ==
                v1::TrainingSpec::PRECISION_FP16),
        backend_(backend),
        device_(backend.device()),
        link_(CoordinatorLink::Connect(task.coordinator(), task.id())) {}

  // CANCELLED if it was asked to stop, and did so in good order.
  absl::Status Run() {
    ASSIGN_OR_RETURN(
        inputs_, OpenJobInputs(task_.job(), rank_,
                               [&](const std::string& text) { Notify(text); }));
    total_steps_ = inputs_.length.steps();
    ASSIGN_OR_RETURN(const std::string checkpoint,
                     rank_ == 0 ? ClaimOutput() : JoinOutput());
    RETURN_IF_ERROR(PrepareBackend());
    const GangOptions options{
        .rank = rank_,
        .size = workers_,
        .address = task_.address(),
        .tree = spec_.tuning().algorithm() == v1::TuningSpec::ALGORITHM_TREE};
    ASSIGN_OR_RETURN(communicator_, backend_.Connect(options, *link_));
    ASSIGN_OR_RETURN(trainer_,
                     Trainer::Create(task_.job(), device_, *communicator_,
                                     StopSignalPending));
    RETURN_IF_ERROR(LoadState(checkpoint));
    Announce();
    RETURN_IF_ERROR(Train());
    if (step_ == total_steps_) RETURN_IF_ERROR(Export());
    // A rank that hung up early could fail another's last real collective. This
    // one carries nothing, so it may fail.
    trainer_->Exchange({}).IgnoreError();
    if (step_ < total_steps_) {
      return Error(
          absl::StatusCode::kCancelled,
          "Stopped after step {} of {}, with a checkpoint to resume from.",
          step_, total_steps_);
    }
    return absl::OkStatus();
  }

 private:
  void Notify(const std::string& text) {
    LogInfo("{}", text);
    link_->ReportNotice(text);
  }

  // These two return the checkpoint to resume from, or "".
  absl::StatusOr<std::string> ClaimOutput() {
    ASSIGN_OR_RETURN(
        output_, OutputFolder::Claim(spec_.output_dir(),
                                     IdentityOf(task_.job(), inputs_.data,
                                                inputs_.weights.checksum())));
    std::vector<std::string> notices;
    ASSIGN_OR_RETURN(std::string checkpoint, output_->FindCheckpoint(notices));
    for (const std::string& notice : notices) Notify(notice);
    attempt_folder_ = output_->AttemptFolder();
    RETURN_IF_ERROR(link_->Put("attempt_folder", attempt_folder_));
    RETURN_IF_ERROR(link_->Put("checkpoint", checkpoint));
    return checkpoint;
  }

  absl::StatusOr<std::string> JoinOutput() {
    ASSIGN_OR_RETURN(attempt_folder_, link_->Get("attempt_folder"));
    // NFS can take a while to show a new folder to another machine.
    for (const Stopwatch waited; !IsFolder(attempt_folder_);
         std::this_thread::sleep_for(std::chrono::milliseconds(200))) {
      if (waited.Seconds() < 30) continue;
      return FailedPrecondition(
          "This node does not see {}, which rank 0 made. Put output_dir on "
          "storage that all nodes share.",
          attempt_folder_);
    }
    return link_->Get("checkpoint");
  }

  // Rank 0 picks the kernels for all.
  absl::Status PrepareBackend() {
    std::string choices;
    if (rank_ != 0) {
      ASSIGN_OR_RETURN(choices, link_->Get("choices"));
    }
    ASSIGN_OR_RETURN(choices, backend_.Prepare(task_.job(), choices));
    return rank_ == 0 ? link_->Put("choices", choices) : absl::OkStatus();
  }

  absl::Status LoadState(const std::string& folder) {
    Checkpoint start{
        .state = {.loss_scale =
                      scaled_ ? spec_.training().loss_scale().initial() : 1},
        .sources = {.master = inputs_.weights.source}};
    if (!folder.empty()) {
      ASSIGN_OR_RETURN(start, OpenCheckpoint(folder, Verify::kStructure));
    }
    step_ = start.step;
    if (step_ > total_steps_) {
      return FailedPrecondition(
          "{} is already at step {}, past this job's {}. Make the job longer, "
          "or choose another output_dir.",
          spec_.output_dir(), step_, total_steps_);
    }
    RETURN_IF_ERROR(trainer_->Load(start.sources, start.state));
    if (output_) {
      ASSIGN_OR_RETURN(metrics_file_,
                       MetricsFile::Open(output_->MetricsPath(), step_));
    }
    return absl::OkStatus();
  }

  void Announce() {
    LogInfo("Rank {} of {} is ready on {}.", rank_, workers_,
            device_.Description());
    if (rank_ != 0) return;
    link_->ReportReady(step_, total_steps_);
    if (step_ == total_steps_)
      return Notify(fmt::format("All {} are already done.",
                                Plural(total_steps_, "step")));
    Notify(fmt::format(
        "Training {} with {} parameters in {} on {} ({}).",
        task_.job().shape().family(),
        FormatCount(static_cast<double>(trainer_->layout().parameter_count())),
        SpellEnum(spec_.training().precision()), Plural(workers_, "worker"),
        device_.Description()));
    if (step_ > 0) Notify(fmt::format("Resuming from step {}.", step_));
  }

  absl::Status Train() {
    const int64_t batch_tokens =
        WorkloadOf(spec_).batch_size * spec_.data().sequence_length();
    ASSIGN_OR_RETURN(
        const Memory ring,
        device_.AllocateStaging(BatchLoader::StagingBytes(batch_tokens)));
    ASSIGN_OR_RETURN(
        validation_staging_,
        device_.AllocateStaging(3 * batch_tokens * sizeof(int32_t)));
    validation_arrays_ = SequenceArrays::Over(
        reinterpret_cast<int32_t*>(validation_staging_.get()), batch_tokens);
    BatchLoader loader({step_ + 1, total_steps_ + 1}, batch_tokens, ring.get(),
                       [&](int64_t step, const SequenceArrays& out) {
                         return inputs_.data.train->ReadBatch(
                             inputs_.length.PositionsOf(step), rank_, workers_,
                             out);
                       });
    since_step_.Lap();
    while (step_ < total_steps_ && !stopping_) {
      ASSIGN_OR_RETURN(v1::StepMetrics metrics, Step(loader));
      const bool last = step_ == total_steps_;
      if (inputs_.data.validation &&
          (last || IsDue(step_, spec_.evaluation().every_steps()))) {
        RETURN_IF_ERROR(Validate(metrics));
      }
      link_->ReportStep(metrics);
      if (metrics_file_) RETURN_IF_ERROR(metrics_file_->Append(metrics));
      if (last || stopping_ || IsDue(step_, spec_.checkpoint().every_steps()))
        RETURN_IF_ERROR(Save());
    }
    return absl::OkStatus();
  }

  absl::StatusOr<v1::StepMetrics> Step(BatchLoader& loader) {
    v1::StepMetrics metrics;
    metrics.set_step(++step_);
    const Stopwatch waiting;
    ASSIGN_OR_RETURN(const Batch batch, loader.Next());
    metrics.set_data_wait_seconds(waiting.Seconds());
    metrics.set_learning_rate(
        spec_.optimizer().adamw().learning_rate() *
        ScheduleFactor(spec_.schedule(), step_, total_steps_));
    ASSIGN_OR_RETURN(const StepResult result,
                     trainer_->Step(batch, metrics.learning_rate()));
    RETURN_IF_ERROR(CheckFinite(result));
    stopping_ = result.stop;
    metrics.set_loss(result.loss);
    if (!result.skipped) metrics.set_grad_norm(result.grad_norm);
    metrics.set_tokens(static_cast<int>(batch.trained_tokens));
    metrics.set_workers(workers_);
    metrics.set_step_seconds(since_step_.Lap());
    metrics.set_tokens_per_second(metrics.tokens() / metrics.step_seconds());
    metrics.set_exposed_communication_seconds(
        result.exposed_communication_seconds);
    if (scaled_) {
      metrics.set_loss_scale(result.loss_scale);
      metrics.set_skipped(result.skipped);
    }
    return metrics;
  }

  absl::Status CheckFinite(const StepResult& result) const {
    const bool overflow_is_normal =
        scaled_ && result.loss_scale > kLeastLossScale;
    if (std::isfinite(result.loss) && (!result.skipped || overflow_is_normal))
      return absl::OkStatus();
    return FailedPrecondition(
        "The {} is NaN or infinite at step {}, so the job stops without saving "
        "that step. {}{}",
        std::isfinite(result.loss) ? "gradient" : "loss", step_,
        step_ == 1 ? "Check the model's weights"
                   : "Lower optimizer.adamw.learning_rate or add warm-up, with "
                     "a new output_dir",
        scaled_ ? ", or use bf16." : ".");
  }

  // A request to stop abandons it, since there may be only seconds left to
  // save.
  absl::Status Validate(v1::StepMetrics& metrics) {
    const Dataset& dataset = *inputs_.data.validation;
    int64_t sequences = dataset.size();
    if (spec_.evaluation().has_max_sequences())
      sequences =
          std::min<int64_t>(sequences, spec_.evaluation().max_sequences());
    double loss_sum = 0;
    int64_t tokens = 0;
    for (int64_t i = 0; i < CeilDiv(sequences, inputs_.length.batch_size);
         ++i) {
      if (stopping_) return absl::OkStatus();
      ASSIGN_OR_RETURN(
          const Batch batch,
          dataset.ReadBatch(Block(sequences, inputs_.length.batch_size, i),
                            rank_, workers_, validation_arrays_));
      ASSIGN_OR_RETURN(const EvaluationResult result,
                       trainer_->Evaluate(batch));
      loss_sum += result.loss_sum;
      tokens += batch.trained_tokens;
      stopping_ = result.stop;
    }
    if (tokens > 0)
      metrics.set_validation_loss(loss_sum / static_cast<double>(tokens));
    return absl::OkStatus();
  }

  absl::Status Save() {
    RETURN_IF_ERROR(SaveCheckpoint(
        *trainer_, rank_, step_,
        OutputFolder::CheckpointFolder(attempt_folder_, step_), [&] {
          RETURN_IF_ERROR(metrics_file_->Sync());
          return output_->CheckCurrent();
        }));
    if (!output_) return absl::OkStatus();
    LogInfo("Saved a checkpoint of step {}.", step_);
    return output_->Prune(spec_.checkpoint().keep());
  }

  absl::Status Export() {
    if (!output_ || output_->HasModel(step_)) return absl::OkStatus();
    return output_->PublishModel(step_, [&](const std::string& folder) {
      return ExportModel(*trainer_, task_.job(), inputs_.data,
                         {.text = inputs_.text}, folder);
    });
  }

  const internal::TrainTask& task_;
  const v1::JobSpec& spec_;
  const int rank_;
  const int workers_;
  const bool scaled_;
  Backend& backend_;
  Device& device_;
  const std::unique_ptr<CoordinatorLink> link_;
  JobInputs inputs_;
  std::optional<OutputFolder> output_;  // Rank 0 alone has these two.
  std::optional<MetricsFile> metrics_file_;
  std::string attempt_folder_;
  Memory validation_staging_;
  SequenceArrays validation_arrays_;
  std::unique_ptr<Communicator> communicator_;
  std::unique_ptr<Trainer> trainer_;
  int step_ = 0;  // The last that ended.
  int total_steps_ = 0;
  bool stopping_ = false;
  Stopwatch since_step_;
};

}  // namespace

WorkerOutcome RunAttempt(const internal::TrainTask& task, Backend& backend) {
  const absl::Status status = Attempt(task, backend).Run();
  WorkerOutcome outcome;
  outcome.set_message(RepairUtf8(MessageOf(status)));
  if (status.ok()) {
    outcome.set_kind(WorkerOutcome::COMPLETED);
  } else if (absl::IsCancelled(status)) {
    outcome.set_kind(WorkerOutcome::STOPPED);
  } else {
    outcome.set_kind(absl::IsUnavailable(status) ? WorkerOutcome::LOST_PEERS
                                                 : WorkerOutcome::FAILED);
  }
  return outcome;
}

}  // namespace lockstep
