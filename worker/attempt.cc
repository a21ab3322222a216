#include "worker/attempt.h"

#include <cmath>

#include "base/logging.h"
#include "base/signals.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "base/units.h"
#include "config/spec_fields.h"
#include "data/batch_loader.h"
#include "worker/checkpoint/checkpoint_saver.h"
#include "worker/checkpoint/hf_export.h"
#include "worker/gang_output.h"
#include "worker/optimizer/schedule.h"

namespace lockstep {
namespace {

using internal::Progress;
using internal::WorkerOutcome;

// No model needs a scale this small: gradients that overflow even so are
// broken.
constexpr double kLeastLossScale = 0x1p-14;
constexpr int kTriesOfAStep = 3;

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
        link_(!task.gpus().gpus().empty()) {}

  // CANCELLED if it was asked to stop, and did so in good order.
  absl::Status Run() {
    RETURN_IF_ERROR(Prepare());
    link_.Enter(Progress::CONNECTING);
    const GangOptions options{
        .rank = rank_,
        .size = workers_,
        .address = task_.address(),
        .tree = spec_.tuning().algorithm() == v1::TuningSpec::ALGORITHM_TREE,
        .abandoned = &CoordinatorLink::Abandoned};
    ASSIGN_OR_RETURN(communicator_, backend_.Connect(options, link_));
    link_.Enter(Progress::RESTORING);
    ASSIGN_OR_RETURN(trainer_,
                     Trainer::Create(task_.job(), device_, *communicator_,
                                     [this] { return WantsToConfer(); }));
    RETURN_IF_ERROR(LoadState());
    RETURN_IF_ERROR(CreateSaver());
    Announce();
    training_ = true;
    RETURN_IF_ERROR(Train());
    link_.Enter(Progress::CONFERRING);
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

  bool has_trained() const { return training_; }

 private:
  absl::Status Prepare() {
    ASSIGN_OR_RETURN(inputs_,
                     OpenJobInputs(task_, [&](const std::string& text) {
                       link_.Notify(text);
                     }));
    total_steps_ = inputs_.length.steps();
    ASSIGN_OR_RETURN(output_, OpenGangOutput(task_, inputs_, link_));
    // Rank 0 picks the kernels for all, and for later attempts too.
    ASSIGN_OR_RETURN(const std::string kept,
                     output_.folder ? output_.folder->ReadKernelChoices()
                                    : link_.Get("choices"));
    link_.Enter(Progress::PREPARING);
    ASSIGN_OR_RETURN(const std::string choices,
                     backend_.Prepare(task_.job(), kept));
    if (!output_.folder) return absl::OkStatus();
    if (!choices.empty() && choices != kept)
      RETURN_IF_ERROR(output_.folder->KeepKernelChoices(choices));
    return link_.Put("choices", choices);
  }

  absl::Status LoadState() {
    Checkpoint start{
        .state = {.loss_scale =
                      scaled_ ? spec_.training().loss_scale().initial() : 1},
        .sources = {.master = inputs_.weights.source}};
    if (!output_.checkpoint.empty()) {
      auto opened = OpenCheckpoint(output_.checkpoint, Verify::kStructure);
      // Rank 0 has just found it sound, so another attempt may fare better.
      if (!opened.ok()) return absl::AbortedError(opened.status().message());
      start = *std::move(opened);
    }
    step_ = start.step;
    if (step_ > total_steps_) {
      return FailedPrecondition(
          "{} is already at step {}, past this job's {}. Make the job longer, "
          "or choose another output_dir.",
          spec_.output_dir(), step_, total_steps_);
    }
    RETURN_IF_ERROR(trainer_->Load(start.sources, start.state));
    if (output_.folder) {
      ASSIGN_OR_RETURN(metrics_file_,
                       MetricsFile::Open(output_.folder->MetricsPath(), step_,
                                         output_.folder->taken_over()));
    }
    return absl::OkStatus();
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
             .attempt_folder = output_.attempt_folder,
             .output = output_.folder ? &*output_.folder : nullptr,
             .metrics = metrics_file_ ? &*metrics_file_ : nullptr,
             .on_disk_wait =
                 [this](bool waiting) {
                   link_.Enter(waiting ? Progress::SAVING
                                       : Progress::CONFERRING);
                 },
             .notify = [this](const std::string& text) { link_.Notify(text); },
             .on_saved = [this](int step) { link_.ReportCheckpoint(step); }}));
    // The last save has no training to make way for.
    if (when.every_minutes() > 0 ||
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
    if (step_ == total_steps_)
      return link_.Notify(fmt::format("All {} are already done.",
                                      Plural(total_steps_, "step")));
    link_.Notify(fmt::format(
        "Training {} with {} parameters in {} on {} ({}).",
        task_.job().shape().family(),
        FormatCount(static_cast<double>(trainer_->layout().parameter_count())),
        SpellEnum(spec_.training().precision()), Plural(workers_, "worker"),
        device_.Description()));
    if (step_ > 0) link_.Notify(fmt::format("Resuming from step {}.", step_));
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
    since_save_.Lap();
    while (step_ < total_steps_ && !wishes_.stop) {
      ASSIGN_OR_RETURN(v1::StepMetrics metrics, Step(loader));
      const bool last = step_ == total_steps_;
      if (inputs_.data.validation &&
          (last || IsDue(step_, spec_.evaluation().every_steps()))) {
        RETURN_IF_ERROR(Validate(metrics));
      }
      link_.ReportStep(metrics);
      if (metrics_file_) RETURN_IF_ERROR(metrics_file_->Append(metrics));
      if (last || wishes_.stop || wishes_.save ||
          IsDue(step_, spec_.checkpoint().every_steps()))
        RETURN_IF_ERROR(Save(/*last=*/last || wishes_.stop));
    }
    return absl::OkStatus();
  }

  // Rank 0's clock alone says when a save is due.
  CheckpointSaver::Wishes OwnWishes() const {
    const double minutes = spec_.checkpoint().every_minutes();
    return {.stop = StopSignalPending(),
            .save = rank_ == 0 && minutes > 0 && !wishes_.save &&
                    since_save_.Seconds() >= 60 * minutes};
  }

  // The step's own collective carries this vote, so that the ranks confer only
  // when one has something to say.
  bool WantsToConfer() const {
    const CheckpointSaver::Wishes own = OwnWishes();
    return own.stop || own.save || saver_->has_news();
  }

  absl::Status ConferIf(bool voted) {
    if (!voted) return absl::OkStatus();
    const Stopwatch stalled;
    ASSIGN_OR_RETURN(const auto wishes, saver_->Confer(OwnWishes()));
    wishes_ = {.stop = wishes_.stop || wishes.stop,
               .save = wishes_.save || wishes.save};
    checkpoint_seconds_ += stalled.Seconds();
    return absl::OkStatus();
  }

  absl::StatusOr<v1::StepMetrics> Step(BatchLoader& loader) {
    v1::StepMetrics metrics;
    metrics.set_step(++step_);
    link_.BeginBatch();
    const Stopwatch waiting;
    ASSIGN_OR_RETURN(const Batch batch, loader.Next());
    metrics.set_data_wait_seconds(waiting.Seconds());
    metrics.set_learning_rate(
        spec_.optimizer().adamw().learning_rate() *
        ScheduleFactor(spec_.schedule(), step_, total_steps_));
    ASSIGN_OR_RETURN(const StepResult result,
                     TakeFiniteStep(batch, metrics.learning_rate()));
    link_.NoteStepSeconds(waiting.Seconds());
    RETURN_IF_ERROR(ConferIf(result.stop));
    metrics.set_loss(result.loss);
    if (!result.skipped) metrics.set_grad_norm(result.grad_norm);
    metrics.set_tokens(static_cast<int>(batch.trained_tokens));
    metrics.set_workers(workers_);
    metrics.set_step_seconds(since_step_.Lap());
    metrics.set_checkpoint_seconds(std::exchange(checkpoint_seconds_, 0));
    metrics.set_tokens_per_second(metrics.tokens() / metrics.step_seconds());
    metrics.set_exposed_communication_seconds(
        result.exposed_communication_seconds);
    if (scaled_) {
      metrics.set_loss_scale(result.loss_scale);
      metrics.set_skipped(result.skipped);
    }
    return metrics;
  }

  // Gradients that are not finite change nothing, on any rank, so the step can
  // be taken again. A fault of the hardware then leaves no trace.
  absl::StatusOr<StepResult> TakeFiniteStep(const Batch& batch,
                                            double learning_rate) {
    StepResult result;
    for (int tries = 1; tries <= kTriesOfAStep; ++tries) {
      ASSIGN_OR_RETURN(result, trainer_->Step(batch, learning_rate));
      const bool overflow_is_normal =
          scaled_ && result.loss_scale > kLeastLossScale;
      if (std::isfinite(result.loss) &&
          (!result.skipped || overflow_is_normal)) {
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
    link_.Enter(Progress::CONFERRING);
    saver_->Finish().IgnoreError();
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
      if (wishes_.stop) return absl::OkStatus();
      link_.BeginBatch();
      ASSIGN_OR_RETURN(
          const Batch batch,
          dataset.ReadBatch(Block(sequences, inputs_.length.batch_size, i),
                            rank_, workers_, validation_arrays_));
      ASSIGN_OR_RETURN(const EvaluationResult result,
                       trainer_->Evaluate(batch));
      loss_sum += result.loss_sum;
      tokens += batch.trained_tokens;
      RETURN_IF_ERROR(ConferIf(result.stop));
    }
    if (tokens > 0)
      metrics.set_validation_loss(loss_sum / static_cast<double>(tokens));
    return absl::OkStatus();
  }

  absl::Status Save(bool last) {
    link_.Enter(Progress::CONFERRING);
    const Stopwatch stalled;
    RETURN_IF_ERROR(last ? saver_->SaveLast(step_) : saver_->Begin(step_));
    checkpoint_seconds_ += stalled.Seconds();
    wishes_.save = false;
    since_save_.Lap();
    return absl::OkStatus();
  }

  absl::Status Export() {
    if (!output_.folder || output_.folder->HasModel(step_))
      return absl::OkStatus();
    link_.Enter(Progress::SAVING);
    return output_.folder->PublishModel(step_, [&](const std::string& folder) {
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
  CoordinatorLink link_;
  JobInputs inputs_;
  GangOutput output_;
  std::optional<MetricsFile> metrics_file_;  // Rank 0 alone has it.
  Memory validation_staging_;
  SequenceArrays validation_arrays_;
  std::unique_ptr<Communicator> communicator_;
  std::unique_ptr<Trainer> trainer_;
  std::unique_ptr<CheckpointSaver> saver_;
  int step_ = 0;  // The last that ended.
  int total_steps_ = 0;
  bool training_ = false;
  CheckpointSaver::Wishes wishes_;  // The gang's.
  double checkpoint_seconds_ = 0;   // Since the last step ended.
  Stopwatch since_step_;
  Stopwatch since_save_;
};

// Whose fault an error is.
WorkerOutcome::Kind KindOf(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kOk:
      return WorkerOutcome::COMPLETED;
    case absl::StatusCode::kCancelled:
      return WorkerOutcome::STOPPED;
    case absl::StatusCode::kUnavailable:
      return WorkerOutcome::LOST_PEERS;
    case absl::StatusCode::kInternal:
    case absl::StatusCode::kUnknown:
    case absl::StatusCode::kAborted:
    case absl::StatusCode::kAlreadyExists:
    case absl::StatusCode::kDeadlineExceeded:
      return WorkerOutcome::FAULTED;
    default:
      return WorkerOutcome::FAILED;
  }
}

}  // namespace

WorkerOutcome RunAttempt(const internal::TrainTask& task, Backend& backend) {
  Attempt attempt(task, backend);
  const absl::Status status = attempt.Run();
  WorkerOutcome outcome;
  outcome.set_kind(KindOf(status.code()));
  outcome.set_message(RepairUtf8(MessageOf(status)));
  if (!attempt.has_trained() && StopSignalPending() &&
      (absl::IsCancelled(status) || absl::IsUnavailable(status))) {
    outcome.set_kind(WorkerOutcome::INTERRUPTED);
    if (absl::IsUnavailable(status))
      outcome.set_message("Stopped while it was starting.");
  }
  return outcome;
}

}  // namespace lockstep
