#include "worker/storage/checkpoint/checkpoint_saver.h"

#include <algorithm>
#include <cstring>

#include "base/logging.h"
#include "base/machine.h"
#include "base/units.h"
#include "worker/storage/checkpoint/replica_check.h"

namespace lockstep {

absl::StatusOr<std::unique_ptr<CheckpointSaver>> CheckpointSaver::Create(
    Trainer& trainer, Device& device, Options options) {
  ASSIGN_OR_RETURN(Memory staging,
                   device.AllocateStaging(CheckpointShare::kPieceBytes));
  return std::unique_ptr<CheckpointSaver>(
      new CheckpointSaver(trainer, std::move(options), std::move(staging)));
}

CheckpointSaver::CheckpointSaver(Trainer& trainer, Options options,
                                 Memory staging)
    : trainer_(trainer),
      options_(std::move(options)),
      share_(trainer),
      staging_(std::move(staging)) {}

void CheckpointSaver::Reserve(Device& device) {
  // This machine's other ranks ask at the same moment.
  constexpr int kMostRanksOnNode = 8;
  const int64_t needed =
      share_.bytes() * std::min(options_.workers, kMostRanksOnNode);
  if (needed < AvailableMemoryBytes() / 4 * 3) {
    if (auto memory =
            device.AllocateStaging(std::max<int64_t>(1, share_.bytes()));
        memory.ok()) {
      snapshot_ = *std::move(memory);
      // Or the first save would wait for the kernel to find the pages.
      std::memset(snapshot_.get(), 0, share_.bytes());
      return;
    }
  }
  options_.notify(fmt::format(
      "Rank {} cannot spare {} of memory for a copy of its state, so training "
      "waits while it writes a checkpoint.",
      options_.rank, FormatBytes(share_.bytes())));
}

SaveStatus CheckpointSaver::TakeStatus() {
  if (has_new_status_.exchange(false) && task_.valid()) result_ = task_.get();
  if (task_.valid()) return {};
  SaveStatus status{.done = true,
                    .failed = !result_.ok(),
                    .failed_for_good = absl::IsFailedPrecondition(result_)};
  checksum_.copy(status.checksum.data(), status.checksum.size() - 1);
  return status;
}

absl::Status CheckpointSaver::Advance(std::span<const SaveStatus> statuses) {
  const SaveProtocol::Decision decision = protocol_.Advance(statuses);
  if (decision.failed_rank >= 0) return Drop(decision);
  if (decision.action == SaveProtocol::Action::kPublish &&
      options_.output != nullptr)
    LaunchPublish(statuses);
  return absl::OkStatus();
}

absl::Status CheckpointSaver::CompareWeights(int step) {
  if (options_.workers == 1) return absl::OkStatus();
  return CheckReplicas(trainer_, options_.rank, step,
                       {staging_.get(), CheckpointShare::kPieceBytes});
}

absl::Status CheckpointSaver::Begin(int step) {
  return Write(step, /*last=*/false);
}

absl::Status CheckpointSaver::Finish() {
  while (protocol_.in_flight()) {
    options_.on_disk_wait(true);
    if (task_.valid()) task_.wait();
    options_.on_disk_wait(false);
    ASSIGN_OR_RETURN(const std::vector<SaveStatus> statuses,
                     trainer_.exchange().AllGather(TakeStatus()));
    RETURN_IF_ERROR(Advance(statuses));
  }
  return absl::OkStatus();
}

absl::Status CheckpointSaver::SaveLast(int step) {
  RETURN_IF_ERROR(Write(step, /*last=*/true));
  return Finish();
}

absl::Status CheckpointSaver::Write(int step, bool last) {
  RETURN_IF_ERROR(Finish());
  RETURN_IF_ERROR(CompareWeights(step));
  RETURN_IF_ERROR(options_.claim.Check());
  protocol_.Begin(step, last);
  state_ = trainer_.update_state();
  fp8_magnitudes_ = trainer_.model().fp8().magnitudes();
  folder_ = CheckpointPath(options_.claim.folder(), step);
  const auto keep_checksum =
      [this](const absl::StatusOr<std::string>& written) {
        checksum_ = written.value_or("");
        return written.status();
      };
  if (!snapshot_) {
    options_.on_disk_wait(true);
    result_ = keep_checksum(share_.WriteFromDevice(trainer_, staging_.get(),
                                                   folder_, options_.rank));
    has_new_status_ = true;
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(share_.CopyTo(trainer_, snapshot_.get()));
  Launch([this, keep_checksum] {
    return keep_checksum(
        share_.WriteFromCopy(snapshot_.get(), folder_, options_.rank));
  });
  return absl::OkStatus();
}

void CheckpointSaver::Launch(std::function<absl::Status()> work) {
  task_ = std::async(std::launch::async, [this, work = std::move(work)] {
    absl::Status status = work();
    has_new_status_ = true;
    return status;
  });
}

void CheckpointSaver::LaunchPublish(std::span<const SaveStatus> statuses) {
  std::vector<std::string> checksums;
  checksums.reserve(statuses.size());
  for (const SaveStatus& rank : statuses)
    checksums.emplace_back(rank.checksum.data());
  const OutputFolder::Retention retention{options_.keep, options_.keep_best,
                                          options_.metrics->validations(),
                                          options_.metrics->known_from_step()};
  Launch([this, checksums, retention, flushed = options_.metrics->Flush()] {
    return flushed.ok() ? Publish(checksums, retention) : flushed;
  });
}

absl::Status CheckpointSaver::Publish(
    const std::vector<std::string>& checksums,
    const OutputFolder::Retention& retention) {
  const int step = protocol_.step();
  RETURN_IF_ERROR(options_.metrics->Sync());
  RETURN_IF_ERROR(options_.output->CheckCurrent());
  RETURN_IF_ERROR(PublishCheckpoint(
      folder_, {step, options_.sequences_through(step), options_.output->id()},
      state_, fp8_magnitudes_, checksums));
  LogInfo("Saved a checkpoint of step {}.", step);
  options_.on_saved(step);
  // The checkpoint is safe, so this must not be taken for its failure.
  if (const absl::Status pruned = options_.output->Prune(retention);
      !pruned.ok())
    options_.notify("Older checkpoints stay for now. " + MessageOf(pruned));
  return absl::OkStatus();
}

absl::Status CheckpointSaver::Drop(const SaveProtocol::Decision& decision) {
  // What is at that path may now be another job's.
  RETURN_IF_ERROR(options_.claim.Check());
  if (options_.output != nullptr) RemoveCheckpoint(folder_).IgnoreError();
  const bool ours = decision.failed_rank == options_.rank;
  const std::string problem = fmt::format(
      "The checkpoint of step {} was not saved. {} Earlier ones are kept",
      protocol_.step(), MessageOf(std::exchange(result_, absl::OkStatus())));
  if (decision.action == SaveProtocol::Action::kDrop) {
    if (ours) options_.notify(problem + ", and training goes on.");
    return absl::OkStatus();
  }
  if (!ours) return absl::UnavailableError("Another rank could not save.");
  return FailedPrecondition(
      "{}: put that right, and start the job again to resume from the newest.",
      problem);
}

}  // namespace lockstep
