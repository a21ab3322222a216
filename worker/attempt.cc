#include "worker/attempt.h"

#include <unistd.h>

#include "absl/strings/str_join.h"
#include "base/buckets.h"
#include "base/logging.h"
#include "base/signals.h"
#include "base/text.h"
#include "base/units.h"
#include "config/defaults.h"
#include "config/distillation.h"
#include "config/spec_fields.h"
#include "output/output_layout.h"
#include "output/saved_job.h"
#include "proto/preference_job.h"
#include "store/lease.h"
#include "worker/disk_check.h"
#include "worker/final_exports.h"
#include "worker/gang.h"
#include "worker/gang_output.h"
#include "worker/outcome.h"
#include "worker/reference_gaps.h"
#include "worker/run_notices.h"
#include "worker/storage/checkpoint/checkpoint_saver.h"
#include "worker/training_loop.h"
#include "worker/untrained_tokens.h"

namespace lockstep {
namespace {

using internal::Progress;
using internal::WorkerOutcome;

class Attempt {
 public:
  Attempt(const internal::TrainTask& task, Backend& backend)
      : task_(task),
        spec_(task_.job().spec()),
        rank_(task.id().rank()),
        workers_(spec_.resources().workers()),
        backend_(backend),
        device_(backend.device()),
        link_(!task.gpus().gpus().empty()) {}

  // CANCELLED if it was asked to stop, and did so in good order.
  absl::Status Run() {
    RETURN_IF_ERROR(Prepare());
    link_.Enter(Progress::CONNECTING);
    GangOptions options = GangOptionsOf(task_);
    options.abandoned = &CoordinatorLink::Abandoned;
    ASSIGN_OR_RETURN(
        gang_, Gang::Connect(backend_, options, WorkloadOf(spec_), link_));
    link_.Enter(Progress::RESTORING);
    RETURN_IF_ERROR(CreateTrainer());
    RETURN_IF_ERROR(LoadState());
    RETURN_IF_ERROR(CreateSaver());
    Announce();
    // So that the branch outlives its parent's checkpoint.
    if (output_.branch_sequences) {
      link_.Enter(Progress::AGREEING);
      RETURN_IF_ERROR(saver_->SaveLast(step_));
    }
    branch_point_ = {};
    ASSIGN_OR_RETURN(TrainingLoop::Past past, SharePast());
    loop_.emplace(ReadyRank{task_, inputs_, device_, *trainer_, *saver_, link_,
                            output_.folder ? &*output_.folder : nullptr,
                            metrics_file_ ? &*metrics_file_ : nullptr},
                  std::move(past));
    ASSIGN_OR_RETURN(step_, loop_->Run());
    ReportMemoryInUse();
    link_.Enter(Progress::AGREEING);
    const bool finished = (step_ == total_steps_ || loop_->IsOutOfPatience()) &&
                          !loop_->owes_validation();
    if (finished && output_.folder) RETURN_IF_ERROR(Finish());
    // A rank that hung up early could fail another's last real collective. This
    // one carries nothing, so it may fail.
    trainer_->exchange().Barrier().IgnoreError();
    if (finished) return absl::OkStatus();
    return Error(
        absl::StatusCode::kCancelled,
        "Stopped after step {} of {}, with a checkpoint to resume from.{}",
        step_, total_steps_,
        loop_->owes_validation() ? " That step will be validated then." : "");
  }

  // A removed folder shows up as the failure of whatever used it next.
  absl::Status Explain(const absl::Status& status) const {
    if (status.ok() || !output_.folder) return status;
    const absl::Status held = output_.claim.Check();
    return held.ok() ? status : held;
  }

  // A bucket gets the lines since the last checkpoint only every few seconds.
  void UploadMetrics() {
    if (metrics_file_ && IsBucketPath(spec_.output_dir()))
      metrics_file_->Sync().IgnoreError();
  }

  bool has_trained() const { return loop_.has_value(); }

  int Report(const WorkerOutcome& outcome) {
    const int exit_status = ReportOutcome(outcome, /*log_failure=*/true);
    link_.Close();
    return exit_status;
  }

  void AwaitCheckpointFiles() {
    if (saver_) saver_->AwaitFiles();
  }

 private:
  absl::Status Prepare() {
    branch_point_ = HoldBranchPoint(task_);
    ASSIGN_OR_RETURN(inputs_, OpenJobInputs(task_, link_));
    RETURN_IF_ERROR(AddTrainedTokens(inputs_));
    *task_.mutable_job()->mutable_shape() = inputs_.recorded_job.shape();
    if (rank_ == 0) {
      for (const std::string& notice : inputs_.data.notices) link_.Warn(notice);
    }
    ASSIGN_OR_RETURN(output_, OpenGangOutput(task_, inputs_, link_));
    RETURN_IF_ERROR(FindStart());
    if (rank_ == 0)
      RETURN_IF_ERROR(CheckDiskSpace(task_, inputs_, step_, link_));
    return PrepareKernels();
  }

  // Rank 0 picks the kernels for all, and for later attempts too.
  absl::Status PrepareKernels() {
    Preparation preparation{
        .decides = output_.folder.has_value(),
        .training_batch_sizes = TrainingBatchSizes(inputs_),
        .validation_batch_sizes = ValidationBatchSizes(inputs_),
        .keep =
            [this](const KernelChoices& choices) {
              return output_.folder->KeepKernelChoices(choices);
            },
        .notify = [this](const std::string& text) { link_.Notify(text); },
        .end_attempt =
            [this](const WorkerOutcome& outcome) { _exit(Report(outcome)); }};
    if (preparation.decides) {
      ASSIGN_OR_RETURN(
          preparation.choices,
          output_.folder->ReadKernelChoices(spec_.branch_from().output_dir()));
    } else {
      ASSIGN_OR_RETURN(const std::string text, link_.Get("choices"));
      ASSIGN_OR_RETURN(preparation.choices,
                       ParseKernelChoices(text, "rank 0's kernel choices"));
    }
    link_.Enter(Progress::PREPARING);
    if (WorkloadOf(spec_).on_gpu) {
      ASSIGN_OR_RETURN(preparation.packed_positions,
                       SamplePackedPositions(task_.job(), inputs_));
    }
    const KernelChoices before = preparation.choices;
    RETURN_IF_ERROR(backend_.Prepare(task_.job(), preparation));
    may_fuse_ = preparation.may_fuse;
    if (!preparation.decides) return absl::OkStatus();
    NotePlacement(preparation.choices);
    if (preparation.choices != before)
      RETURN_IF_ERROR(preparation.keep(preparation.choices));
    return link_.Put("choices", FormatKernelChoices(preparation.choices));
  }

  // NCCL lays its rings along the links between the GPUs, which orders its
  // sums. A sum of two has only one order.
  void NotePlacement(KernelChoices& choices) {
    if (task_.gang_gpus().empty()) return;
    const std::string gpus = absl::StrJoin(task_.gang_gpus(), ",");
    const std::string before = std::exchange(choices["gpus"], gpus);
    if (workers_ > 2 && !before.empty() && before != gpus) {
      link_.Notify(
          "The workers are on other GPUs than last time. NCCL may add their "
          "gradients in another order, so results can differ in their "
          "rounding.");
    }
  }

  absl::Status CreateTrainer() {
    const v1::ResolvedJob job =
        may_fuse_ ? task_.job() : WithoutFusion(task_.job());
    ASSIGN_OR_RETURN(trainer_, Trainer::Create(
                                   job, device_, *gang_.all,
                                   [this] {
                                     return loop_ ? loop_->VotesToGather()
                                                  : StopSignalPending();
                                   },
                                   gang_.groups()));
    return absl::OkStatus();
  }

  absl::Status FindStart() {
    const bool scaled =
        spec_.training().precision() == v1::TrainingSpec::PRECISION_FP16;
    start_.state.loss_scale =
        scaled ? spec_.training().loss_scale().initial() : 1;
    if (!output_.checkpoint.empty()) {
      auto opened = OpenCheckpoint(output_.checkpoint, Verify::kStructure);
      // Rank 0 has just found it sound, so another attempt may fare better.
      if (!opened.ok()) return absl::AbortedError(opened.status().message());
      start_ = *std::move(opened);
    }
    RETURN_IF_ERROR(ResumeAt(start_.origin));
    first_step_ = step_;
    return absl::OkStatus();
  }

  absl::Status LoadState() {
    const Checkpoint start = std::exchange(start_, {});
    if (HasReferenceModel(spec_)) {
      RETURN_IF_ERROR(FindReferenceGaps(
          {spec_, rank_, inputs_, *trainer_, device_,
           output_.folder ? &*output_.folder : nullptr, link_}));
    }
    if (Teacher* teacher = trainer_->teacher())
      RETURN_IF_ERROR(teacher->Load(inputs_.teacher.source));
    RETURN_IF_ERROR(trainer_->Load(inputs_.weights.all, start.state,
                                   start.saved, start.fp8_magnitudes));
    if (output_.folder) {
      ASSIGN_OR_RETURN(metrics_file_,
                       MetricsFile::Open(*output_.folder, step_,
                                         spec_.branch_from().step()));
      metrics_were_short_ =
          !metrics_file_->IsComplete() && !output_.folder->taken_over();
    }
    return absl::OkStatus();
  }

  // Version 1 of a checkpoint does not say. Only a job's last step can be
  // short, and the model that it exported has its length.
  int64_t SequencesTaken(const CheckpointOrigin& origin) const {
    if (output_.branch_sequences) return *output_.branch_sequences;
    if (origin.sequences) return *origin.sequences;
    const int64_t full = origin.step * inputs_.length.batch_size;
    const std::optional<v1::JobSpec> ended =
        ExportedJob(JoinPath(spec_.output_dir(), kModelLink));
    const JobLength then =
        ended ? LengthOf(*ended, *inputs_.data.train).value_or(inputs_.length)
              : inputs_.length;
    return then.steps() == origin.step ? std::min(full, then.sequences) : full;
  }

  absl::Status ResumeAt(const CheckpointOrigin& origin) {
    step_ = origin.step;
    const JobLength asked = inputs_.length;
    const int64_t taken = step_ == 0 ? 0 : SequencesTaken(origin);
    // A corrected reading can leave less data than the job has already taken.
    const bool is_past_end =
        step_ > asked.steps() &&
        (asked.counts_steps ||
         (taken > asked.sequences && !inputs_.began_with_other_reading));
    if (is_past_end) {
      return FailedPrecondition(
          "{} is already at step {}, past this job's {}. Make the job longer, "
          "or choose another output_dir.",
          spec_.output_dir(), step_, asked.steps());
    }
    inputs_.length = asked.ResumedAt(step_, taken);
    total_steps_ = inputs_.length.steps();
    return absl::OkStatus();
  }

  // Only rank 0 can tell, by the metrics file.
  absl::StatusOr<TrainingLoop::Past> SharePast() {
    constexpr const char* kKey = "past-validations";
    TrainingLoop::Past past{.step = step_};
    if (!inputs_.data.validation) return past;
    internal::PastValidations shared;
    if (metrics_file_) {
      const std::optional<v1::StepMetrics>& last = metrics_file_->last_step();
      const std::map<int, double>& losses =
          metrics_file_->validations().losses();
      shared.mutable_losses()->insert(losses.begin(), losses.end());
      shared.set_last_is_owed(
          last && !last->has_validation_loss() &&
          TrainingLoop::ValidatesAfter(step_, spec_, inputs_));
      RETURN_IF_ERROR(link_.Put(kKey, shared.SerializeAsString()));
    } else {
      ASSIGN_OR_RETURN(const std::string bytes, link_.Get(kKey));
      shared.ParseFromString(bytes);
    }
    past.owes_validation = shared.last_is_owed();
    for (const auto& [step, loss] : shared.losses())
      past.validations.Add(step, loss);
    return past;
  }

  absl::Status CreateSaver() {
    const v1::CheckpointSpec& when = spec_.checkpoint();
    ASSIGN_OR_RETURN(
        saver_,
        CheckpointSaver::Create(
            *trainer_, device_,
            {.rank = rank_,
             .workers = workers_,
             .keep = when.keep(),
             .keep_best = BestStepsKept(spec_),
             .claim = output_.claim,
             .sequences_through =
                 [this](int step) {
                   return inputs_.length.PositionsOf(step).end;
                 },
             .output = output_.folder ? &*output_.folder : nullptr,
             .metrics = metrics_file_ ? &*metrics_file_ : nullptr,
             .on_disk_wait =
                 [this](bool waiting) {
                   link_.Enter(waiting ? Progress::SAVING : Progress::AGREEING);
                 },
             .notify = [this](const std::string& text) { link_.Notify(text); },
             .on_saved = [this](int step) { link_.ReportCheckpoint(step); }}));
    // The last save has no training to make way for.
    if (when.every_minutes() > 0 || when.every_epochs() > 0 ||
        BestStepsKept(spec_) > 0 ||
        (when.every_steps() > 0 &&
         RoundUp(step_ + 1, when.every_steps()) < total_steps_))
      saver_->Reserve(device_);
    return saver_->CompareWeights(step_);
  }

  void Announce() {
    LogInfo("Rank {} of {} is ready on {}.", rank_, workers_,
            device_.Description());
    if (rank_ != 0) return;
    link_.ReportReady(step_, total_steps_);
    for (const std::string& notice :
         ScheduleNotices(spec_, total_steps_, metrics_file_->last_step()))
      link_.Warn(notice);
    if (!metrics_file_->IsComplete())
      link_.Warn(fmt::format("{} lacks some of the steps that were taken.",
                             metrics_file_->path()));
    if (step_ == total_steps_)
      return link_.Notify(fmt::format("All {} are already done.",
                                      Plural(total_steps_, "step")));
    const ModelDescription model(task_.job());
    const auto count = [](int64_t parameters) {
      return FormatCount(static_cast<double>(parameters));
    };
    const int64_t trained = model.TrainedParameterCount();
    link_.Notify(
        fmt::format("Training {} with {} parameters{} in {} on {} ({}).",
                    task_.job().shape().family(), count(model.ParameterCount()),
                    trained == model.ParameterCount()
                        ? ""
                        : fmt::format(" ({} trained)", count(trained)),
                    SpellEnum(spec_.training().precision()),
                    Plural(workers_, "worker"), device_.Description()));
    if (model.teacher)
      link_.Notify(DescribeDistillation(spec_.training().distill()));
    link_.Notify(SettingsNotice(spec_, total_steps_));
    if (step_ > 0 && !output_.branch_sequences)
      link_.Notify(fmt::format("Resuming from step {}.", step_));
  }

  void ReportMemoryInUse() {
    const std::optional<int64_t> used = backend_.UsedBytes();
    if (rank_ == 0 && used)
      link_.Notify(fmt::format("{} of rank 0's GPU memory is in use.",
                               FormatBytes(*used)));
  }

  absl::Status Finish() {
    if (step_ < total_steps_)
      link_.Warn(fmt::format(
          "It ends early, after step {} of {}: {} in a row did not improve on "
          "the best (evaluation.patience).",
          step_, total_steps_,
          Plural(spec_.evaluation().patience(), "validation")));
    if (metrics_file_->first_step() && metrics_file_->last_step()) {
      const std::string notice =
          LossNotice(*metrics_file_->first_step(), *metrics_file_->last_step(),
                     spec_.training().global_batch_size());
      if (!notice.empty()) link_.Warn(notice);
    }
    RETURN_IF_ERROR(Export());
    RETURN_IF_ERROR(output_.folder->CheckCurrent());
    if (metrics_file_->IsComplete() || metrics_were_short_)
      return absl::OkStatus();
    return FailedPrecondition(
        "{} was removed or changed while the job ran, so it lacks steps. The "
        "model and the checkpoints are whole.",
        metrics_file_->path());
  }

  absl::Status Export() {
    link_.Enter(Progress::SAVING);
    ASSIGN_OR_RETURN(
        const int model_step,
        PublishFinalExports(
            {spec_, inputs_, *output_.folder, *metrics_file_, link_, step_,
             step_ == first_step_
                 ? output_.checkpoint
                 : CheckpointPath(output_.claim.folder(), step_)}));
    const std::optional<v1::StepMetrics>& first = metrics_file_->first_step();
    if (!first || !first->has_initial_validation_loss() ||
        first->step() <= output_.folder->other_validation_through_step())
      return absl::OkStatus();
    const std::string notice =
        ValidationNotice(first->initial_validation_loss(),
                         metrics_file_->validations(), model_step);
    if (!notice.empty()) link_.Warn(notice);
    return absl::OkStatus();
  }

  internal::TrainTask task_;
  const v1::JobSpec& spec_;
  const int rank_;
  const int workers_;
  Backend& backend_;
  Device& device_;
  CoordinatorLink link_;
  UniqueFd branch_point_;
  JobInputs inputs_;
  GangOutput output_;
  bool may_fuse_ = true;
  Checkpoint start_;                         // Until it is loaded.
  std::optional<MetricsFile> metrics_file_;  // Rank 0 alone has it.
  Gang gang_;
  // Before the trainer, whose streams may ask for its vote until they end.
  std::optional<TrainingLoop> loop_;
  std::unique_ptr<Trainer> trainer_;
  std::unique_ptr<CheckpointSaver> saver_;
  int first_step_ = 0;  // The one that this attempt went on from.
  int step_ = 0;        // The last that ended.
  int total_steps_ = 0;
  bool metrics_were_short_ = false;  // Already when the job was submitted.
};

}  // namespace

void RunAttemptAndExit(const internal::TrainTask& task, Backend& backend) {
  auto attempt = std::make_unique<Attempt>(task, backend);
  const absl::Status status =
      WithKeptBucketError(attempt->Explain(attempt->Run()));
  // After any other end, the next attempt repeats those steps.
  if (status.ok() || absl::IsFailedPrecondition(status))
    attempt->UploadMetrics();
  WorkerOutcome outcome = OutcomeOf(status);
  if (!attempt->has_trained() && StopSignalPending() &&
      (absl::IsCancelled(status) || absl::IsUnavailable(status))) {
    outcome.set_kind(WorkerOutcome::INTERRUPTED);
    if (absl::IsUnavailable(status))
      outcome.set_message("Stopped while it was starting.");
  }
  const int exit_status = attempt->Report(outcome);
  attempt->AwaitCheckpointFiles();
  ReleaseAllLeases();
  // After a failure the peers may be inside a collective, and only this
  // process's end frees them.
  if (exit_status == 0) {
    constexpr unsigned kTeardownSeconds = 10;
    alarm(kTeardownSeconds);
    attempt.reset();
  }
  std::fflush(nullptr);
  _exit(exit_status);
}

}  // namespace lockstep
