#include "worker/policy/policy_stepper.h"

#include <algorithm>

#include "base/durable_file.h"
#include "base/stopwatch.h"
#include "output/output_layout.h"
#include "output/policy_steps.h"
#include "proto/message_io.h"

namespace lockstep {
namespace {

// Ranks wait on the host, since a collective keeps a GPU busy, and a sampler
// may share it. This often they meet, to hear of a stop or a finished save.
constexpr std::chrono::milliseconds kWaitingRound(250);

struct WaitingStatus {
  bool votes = false;
  // The rest count only from rank 0.
  bool is_stored = false;
  bool is_replay = false;
  bool is_receiving = false;
};

absl::Status CreateStepFolders(const std::string& output_dir) {
  const std::string top = JoinPath(output_dir, kPolicyStepsFolder);
  RETURN_IF_ERROR(CreateFolder(top));
  for (const StepFile kind :
       {StepFile::kRollouts, StepFile::kWeights, StepFile::kAnswer})
    RETURN_IF_ERROR(CreateFolder(StepFolderPath(output_dir, kind)));
  RETURN_IF_ERROR(SyncFolder(top));
  return SyncFolder(output_dir);
}

}  // namespace

absl::StatusOr<std::unique_ptr<PolicyStepper>> PolicyStepper::Create(
    const ReadyRank& ready) {
  const Workload& work = ready.trainer.work();
  const RolloutPacker::Options packing{
      .row_length = work.whole_length(),
      .lengths = work.on_gpu ? RowLengths::kFew : RowLengths::kAny,
      .rows_per_part = work.batch_size,
      .workers = work.data_ranks()};
  ASSIGN_OR_RETURN(Memory staging, ready.device.AllocateStaging(
                                       RolloutPacker::BytesOfPart(packing)));
  if (ready.output != nullptr)
    RETURN_IF_ERROR(CreateStepFolders(ready.output->path()));
  return std::unique_ptr<PolicyStepper>(
      new PolicyStepper(ready, packing, std::move(staging)));
}

PolicyStepper::PolicyStepper(const ReadyRank& ready,
                             const RolloutPacker::Options& packing,
                             Memory staging)
    : ready_(ready),
      spec_(ready.task.job().spec()),
      packing_(packing),
      staging_(std::move(staging)),
      publisher_(ready) {
  if (ready.output != nullptr) inbox_.emplace(*ready.output, ready.link);
}

absl::StatusOr<bool> PolicyStepper::AwaitRollouts(int step,
                                                  const Gathering& gathering) {
  const Stopwatch waiting;
  packer_.reset();
  stored_ = {};
  if (inbox_) RETURN_IF_ERROR(inbox_->Prune());
  ASSIGN_OR_RETURN(const bool is_stored, AwaitStored(step, gathering));
  if (!is_stored) return false;
  ASSIGN_OR_RETURN(stored_,
                   ReadStoredRollouts(spec_.output_dir(), step,
                                      {ready_.task.job().shape().vocab_size(),
                                       packing_.row_length}));
  packer_.emplace(stored_.rollouts(), packing_);
  waited_seconds_ = waiting.Seconds();
  return true;
}

absl::StatusOr<bool> PolicyStepper::AwaitStored(int step,
                                                const Gathering& gathering) {
  WaitingStatus own;
  if (inbox_) {
    ASSIGN_OR_RETURN(own.is_stored, inbox_->Holds(step));
    own.is_replay =
        PathExists(StepFilePath(spec_.output_dir(), StepFile::kAnswer, step));
  }
  const double idle_seconds = 60 * spec_.training().policy().idle_minutes();
  for (Stopwatch quiet;;) {
    // A gang that still meets has not hung.
    ready_.link.BeginBatch();
    own.votes = gathering.votes();
    ASSIGN_OR_RETURN(const std::vector<WaitingStatus> all,
                     ready_.trainer.exchange().AllGather(own));
    is_replay_ = all.front().is_replay;
    if (all.front().is_stored) return true;
    ASSIGN_OR_RETURN(const bool goes_on, gathering.agree(std::ranges::any_of(
                                             all, &WaitingStatus::votes)));
    if (!goes_on) return false;
    if (!inbox_) {
      if (all.front().is_receiving) continue;
      const auto deadline = std::chrono::steady_clock::now() + kWaitingRound;
      RETURN_IF_ERROR(ready_.link.AwaitRolloutChunk(deadline).status());
      continue;
    }
    ASSIGN_OR_RETURN(own.is_stored, inbox_->Fetch(step, kWaitingRound));
    own.is_receiving = inbox_->is_receiving();
    if (own.is_stored || own.is_receiving) quiet.Lap();
    if (idle_seconds > 0 && quiet.Seconds() >= idle_seconds) {
      ready_.link.ReportIdle();
      quiet.Lap();
    }
  }
}

absl::StatusOr<StepResult> PolicyStepper::Train(double learning_rate) {
  const int rank = ready_.trainer.work().DataRankOf(ready_.task.id().rank());
  // The coordinator judges a hang by parts, since steps may differ vastly.
  for (int64_t part = 0;; ++part) {
    const Stopwatch training;
    ready_.link.BeginBatch();
    Batch batch = packer_->WritePart(part, rank, staging_.get());
    // So that it counts as one of the job's usual batches, which have graphs.
    batch.global_sequences = spec_.training().global_batch_size();
    if (part + 1 == packer_->parts()) {
      auto result = ready_.trainer.Step(batch, learning_rate);
      ready_.link.NoteStepSeconds(training.Seconds());
      return result;
    }
    RETURN_IF_ERROR(ready_.trainer.Accumulate(batch));
    ready_.link.NoteStepSeconds(training.Seconds());
  }
}

absl::Status PolicyStepper::Publish(v1::StepMetrics& metrics) {
  const Stopwatch publishing;
  if (!is_replay_) RETURN_IF_ERROR(publisher_.Publish(metrics.step()));
  metrics.set_publish_seconds(publishing.Seconds());
  metrics.set_weights_dir(
      StepFilePath(spec_.output_dir(), StepFile::kWeights, metrics.step()));
  metrics.set_data_wait_seconds(waited_seconds_);
  metrics.set_tokens(static_cast<int>(packer_->trained_tokens()));
  metrics.set_input_tokens(static_cast<int>(packer_->input_tokens()));
  metrics.set_rollouts(stored_.rollouts_size());
  *metrics.mutable_figures() = stored_.figures();
  return absl::OkStatus();
}

absl::Status PolicyStepper::Answer(const v1::StepMetrics& metrics) {
  if (!inbox_ || is_replay_) return absl::OkStatus();
  internal::StepAnswer answer;
  answer.set_format_version(kStepAnswerVersion);
  answer.set_checksum(stored_.checksum());
  *answer.mutable_metrics() = metrics;
  RETURN_IF_ERROR(ready_.output->CheckCurrent());
  RETURN_IF_ERROR(WriteFileDurably(
      StepFilePath(spec_.output_dir(), StepFile::kAnswer, metrics.step()),
      ToJson(answer, JsonLayout::kOneLine)));
  if (const absl::Status pruned = publisher_.Prune(metrics.step());
      !pruned.ok())
    ready_.link.Notify("Older weights stay for now. " + MessageOf(pruned));
  ready_.link.ReportAnswer(answer);
  return absl::OkStatus();
}

}  // namespace lockstep
