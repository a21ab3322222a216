#include "worker/policy/rollout_inbox.h"

#include "base/durable_file.h"
#include "output/policy_steps.h"

namespace lockstep {
namespace {

constexpr const char* kLostRolloutsAdvice =
    "Restore it, or go on from the last checkpoint in another output_dir, with "
    "branch_from.";

}  // namespace

absl::StatusOr<bool> RolloutInbox::Holds(int step) const {
  const std::string path =
      StepFilePath(output_.path(), StepFile::kRollouts, step);
  if (PathExists(path)) return true;
  if (!PathExists(StepFilePath(output_.path(), StepFile::kAnswer, step)))
    return false;
  return DataLoss("{} is missing, so step {} cannot be replayed. {}", path,
                  step, kLostRolloutsAdvice);
}

absl::StatusOr<bool> RolloutInbox::Fetch(int step,
                                         std::chrono::milliseconds limit) {
  using Clock = std::chrono::steady_clock;
  is_receiving_ = false;
  Request(step);
  for (const auto deadline = Clock::now() + limit; Clock::now() < deadline;) {
    ASSIGN_OR_RETURN(const std::optional<internal::RolloutChunk> chunk,
                     link_.AwaitRolloutChunk(deadline));
    if (!chunk || chunk->step() != step) continue;
    // The call that it was fetching has gone.
    if (chunk->call() != call_ && chunk->offset() == 0) {
      call_ = chunk->call();
      bytes_.clear();
    }
    if (chunk->call() != call_ || chunk->offset() != std::ssize(bytes_))
      continue;
    is_receiving_ = true;
    bytes_ += chunk->data();
    if (std::ssize(bytes_) == chunk->total_bytes()) {
      RETURN_IF_ERROR(Store(step));
      return true;
    }
    Request(step);
  }
  return false;
}

void RolloutInbox::Request(int step) {
  internal::RolloutRequest request;
  request.set_step(step);
  request.set_call(call_);
  request.set_offset(std::ssize(bytes_));
  link_.RequestRollouts(request);
}

absl::Status RolloutInbox::Store(int step) {
  RETURN_IF_ERROR(output_.CheckCurrent());
  call_ = 0;
  is_receiving_ = false;
  return WriteFileDurably(
      StepFilePath(output_.path(), StepFile::kRollouts, step),
      std::exchange(bytes_, {}));
}

absl::Status RolloutInbox::Prune() const {
  const auto kept = ListKeptCheckpoints(output_.path());
  if (!kept.ok()) return absl::OkStatus();
  RETURN_IF_ERROR(output_.CheckCurrent());
  return RemoveStepFilesThrough(
      output_.path(), StepFile::kRollouts,
      std::ranges::min(*kept, {}, &CheckpointFolder::step).step);
}

absl::StatusOr<internal::StoredRollouts> ReadStoredRollouts(
    const std::string& output_dir, int step, RolloutLimits limits) {
  constexpr int64_t kMostOtherBytes = 1 << 20;
  const std::string path = StepFilePath(output_dir, StepFile::kRollouts, step);
  ASSIGN_OR_RETURN(const std::string bytes,
                   ReadFile(path, kMaxRolloutBytes + kMostOtherBytes));
  const auto damaged = [&] {
    return DataLoss("{} is damaged, so step {} cannot be replayed. {}", path,
                    step, kLostRolloutsAdvice);
  };
  internal::StoredRollouts stored;
  if (!stored.ParseFromString(bytes)) return damaged();
  if (stored.format_version() > kStoredRolloutsVersion) {
    return FailedPrecondition(
        "{} has format version {}, but this release reads up to {}. Upgrade "
        "Lockstep.",
        path, stored.format_version(), kStoredRolloutsVersion);
  }
  // The job may have been submitted again with a shorter sequence length.
  RolloutChecker checker(limits);
  RETURN_IF_ERROR(WithContext(path, checker.Add(stored.rollouts())));
  const absl::StatusOr<std::string> checksum = checker.Finish();
  if (!checksum.ok() || *checksum != stored.checksum() || stored.step() != step)
    return damaged();
  return stored;
}

}  // namespace lockstep
