#include "worker/storage/output_folder.h"

#include <unistd.h>

#include <algorithm>
#include <sstream>

#include "base/allowed_paths.h"
#include "base/buckets.h"
#include "base/durable_file.h"
#include "base/file_lock.h"
#include "base/folder_entry.h"
#include "base/logging.h"
#include "base/secrets.h"
#include "base/symlink.h"
#include "output/folder_owners.h"
#include "output/output_layout.h"
#include "output/output_record.h"
#include "worker/storage/checkpoint/checkpoint.h"
#include "worker/storage/reading_change.h"

namespace lockstep {
namespace {

// As against a checkpoint that may be sound, but that this process cannot read.
bool IsDamage(const absl::Status& status) {
  return !absl::IsFailedPrecondition(status) &&
         !absl::IsPermissionDenied(status) && !BlameOf(status);
}

// The names that the job will point at its export.
std::vector<std::string> LinksOf(const JobIdentity& identity) {
  if (identity.record.identity().contains("model.lora.rank"))
    return {kModelLink, kAdapterLink};
  return {kModelLink};
}

absl::Status CheckIsUnused(const std::string& path,
                           const JobIdentity& identity) {
  std::vector<std::string> names = LinksOf(identity);
  names.insert(names.begin(), {kMetricsName, kCheckpointsFolder,
                               kSavedJobFolder, kPolicyStepsFolder});
  for (const std::string& name : names) {
    if (!PathExists(JoinPath(path, name)) &&
        ReadLink(JoinPath(path, name)).empty())
      continue;
    return FailedPrecondition(
        "The output folder {} already holds `{}`, which this job did not "
        "write. Choose another output_dir.",
        path, name);
  }
  return absl::OkStatus();
}

// The coordinator checked this too, but a folder may have been moved since.
absl::Status CheckMayWrite(const std::string& path,
                           const OutputFolder::Claimant& claimant) {
  if (claimant.owner.empty() || claimant.is_admin) return absl::OkStatus();
  for (const auto& [folder, owner] : FoldersWrittenBy(RealPath(path))) {
    if (owner.empty() || owner == claimant.owner) continue;
    return Error(absl::StatusCode::kPermissionDenied,
                 "The output folder {} belongs to {}. Only they or an admin "
                 "may reuse it. Choose another output_dir.",
                 folder, owner);
  }
  return absl::OkStatus();
}

// Gives the folder's record, if it has one. `reading_notice` is set if the
// job's data may now read differently.
absl::StatusOr<std::optional<internal::OutputRecord>> CheckOwner(
    const std::string& path, const JobIdentity& identity,
    const OutputFolder::Claimant& claimant, std::string& reading_notice) {
  RETURN_IF_ERROR(CheckMayWrite(path, claimant));
  ASSIGN_OR_RETURN(std::optional<internal::OutputRecord> stored,
                   ReadOutputRecord(path));
  if (!claimant.folder_id.empty() &&
      (!stored || stored->folder_id() != claimant.folder_id)) {
    return FailedPrecondition(
        "{} was removed or replaced since this job began there. Submit the job "
        "again to start anew.",
        path);
  }
  if (!stored) {
    RETURN_IF_ERROR(CheckIsUnused(path, identity));
    return stored;
  }
  if (!claimant.job_id.empty() && stored->job_id() == claimant.job_id) {
    if (const std::string changed = identity.FindChangedInput(*stored);
        !changed.empty()) {
      return FailedPrecondition(
          "{} has changed or gone since this job began. Restore it, or submit "
          "the job again.",
          changed);
    }
  }
  reading_notice = AdoptTodaysReading(path, identity, *stored);
  if (const std::string difference = identity.DescribeDifference(*stored);
      !difference.empty()) {
    return FailedPrecondition(
        "The output folder {} belongs to a different job: {}. Undo that change "
        "to resume it, or choose another output_dir, with branch_from to go on "
        "from one of its checkpoints.",
        path, difference);
  }
  if (identity.compares_validations && reading_notice.empty() &&
      !stored->validation_checksum().empty() &&
      stored->validation_checksum() != identity.record.validation_checksum()) {
    return FailedPrecondition(
        "The job in {} was validated on other data, so keep_best and patience "
        "cannot compare its losses with new ones. Undo that change, or choose "
        "another output_dir, with branch_from to go on from a checkpoint.",
        path);
  }
  for (const std::string& name : LinksOf(identity)) {
    const std::string link = JoinPath(path, name);
    if (!PathExists(link) || !ReadLink(link).empty()) continue;
    return FailedPrecondition(
        "{} must be a link, which the job points at its export, but is a real "
        "folder or file. Move it away.",
        link);
  }
  return stored;
}

// Notes which of the folder's validation losses are on other data than those
// to come. A job that does not validate changes nothing.
void CarryOverValidation(const std::string& path,
                         const internal::OutputRecord& stored,
                         internal::OutputRecord& record) {
  if (record.validation_checksum().empty())
    record.set_validation_checksum(stored.validation_checksum());
  record.set_other_validation_through_step(
      stored.other_validation_through_step());
  if (stored.validation_checksum().empty() ||
      stored.validation_checksum() == record.validation_checksum())
    return;
  const auto newest = FindKeptCheckpoint(path, /*step=*/0);
  record.set_other_validation_through_step(newest.ok() ? newest->step : 0);
}

// The lock file names its last holder. Returns whether that was an earlier
// start of the claimant's job, whose lock is then broken: after a partition it
// can still be held.
absl::StatusOr<bool> BreakOwnLock(const std::string& path,
                                  const OutputFolder::Claimant& claimant) {
  const std::string lock_path = JoinPath(path, kLockFileName);
  std::istringstream holder(ReadFile(lock_path, 4096).value_or(""));
  OutputFolder::Claimant last{};
  if (!(holder >> last.job_id >> last.attempt) ||
      last.job_id != claimant.job_id)
    return false;
  if (last.attempt >= claimant.attempt) return AttemptClaim::Lost(path);
  RETURN_IF_ERROR(RemoveRecursively(lock_path));
  return true;
}

absl::StatusOr<UniqueFd> LockOutput(const std::string& path,
                                    const OutputFolder::Claimant& claimant) {
  if (!IsBucketPath(path)) return LockFolder(path, "job");
  absl::StatusOr<UniqueFd> lock =
      InBucket(&Buckets::Lock, JoinPath(path, kLockFileName),
               fmt::format("{} {}", claimant.job_id, claimant.attempt));
  if (!absl::IsAlreadyExists(lock.status())) return lock;
  return FailedPrecondition(
      "{} is in use by another job. Stop that one, or choose another folder.",
      path);
}

// Exclusive, for storage whose locks do not reach other machines, or can lapse.
absl::Status ClaimAttemptFolder(const std::string& folder) {
  if (!IsBucketPath(folder)) return CreateNewFolder(folder, "claim");
  return InBucket(&Buckets::WriteNew, JoinPath(folder, ".claimed"),
                  RandomHex(8));
}

// The parts that killed attempts sent are billed, but no listing shows them.
void AbortAbandonedUploads(const std::string& path) {
  for (const std::string& prefix :
       {JoinPath(kCheckpointsFolder, "attempt-"),
        JoinPath(kExportsFolder, "step-"), std::string(kPolicyStepsFolder),
        std::string(kSavedJobFolder), std::string(kReferenceGapsName)}) {
    const absl::Status aborted =
        InBucket(&Buckets::AbortUploads, JoinPath(path, prefix));
    if (!aborted.ok())
      return LogWarning("Unfinished uploads may remain. {}",
                        MessageOf(aborted));
  }
}

absl::Status SignLock(const UniqueFd& lock, const std::string& path,
                      const OutputFolder::Claimant& claimant) {
  if (IsBucketPath(path)) return absl::OkStatus();  // It was, as it was taken.
  if (ftruncate(lock.get(), 0) != 0) return SystemError("lock", path);
  RETURN_IF_ERROR(WriteAll(
      lock.get(), fmt::format("{} {}\n", claimant.job_id, claimant.attempt),
      JoinPath(path, kLockFileName)));
  return fsync(lock.get()) == 0 ? absl::OkStatus() : SystemError("lock", path);
}

}  // namespace

absl::StatusOr<OutputFolder> OutputFolder::Claim(const std::string& path,
                                                 const JobIdentity& identity,
                                                 const Claimant& claimant) {
  RETURN_IF_ERROR(FileConfinement().Check(path));
  std::string reading_notice;
  // Once before the lock, so that a stranger's folder does not even gain that.
  RETURN_IF_ERROR(
      CheckOwner(path, identity, claimant, reading_notice).status());
  ASSIGN_OR_RETURN(const bool taken_over, BreakOwnLock(path, claimant));
  ASSIGN_OR_RETURN(UniqueFd lock, LockOutput(path, claimant));
  ASSIGN_OR_RETURN(const auto stored,
                   CheckOwner(path, identity, claimant, reading_notice));
  RETURN_IF_ERROR(SignLock(lock, path, claimant));
  internal::OutputRecord record = identity.record;
  record.set_folder_id(stored && !stored->folder_id().empty()
                           ? stored->folder_id()
                           : RandomHex(16));
  record.set_job_id(claimant.job_id);
  record.set_owner(stored && !stored->owner().empty() ? stored->owner()
                                                      : claimant.owner);
  record.set_has_checkpoints_without_id(stored &&
                                        stored->has_checkpoints_without_id());
  record.set_reading_changed(!reading_notice.empty() ||
                             (stored && stored->reading_changed()));
  if (stored) CarryOverValidation(path, *stored, record);
  if (!stored || stored->job_id() != claimant.job_id ||
      stored->validation_checksum() != record.validation_checksum() ||
      stored->reading_version() != kReadingVersion || !reading_notice.empty())
    RETURN_IF_ERROR(WriteOutputRecord(path, record));
  RETURN_IF_ERROR(CreateFolder(JoinPath(path, kCheckpointsFolder)));
  ASSIGN_OR_RETURN(const std::vector<int> attempts, ListAttempts(path));
  OutputFolder folder(path, std::move(lock),
                      attempts.empty() ? 1 : attempts.front() + 1);
  folder.id_ = record.folder_id();
  folder.has_checkpoints_without_id_ = record.has_checkpoints_without_id();
  folder.taken_over_ = taken_over;
  folder.other_validation_through_step_ =
      record.other_validation_through_step();
  folder.correction_ = reading_notice;
  folder.needed_ = claimant.needed;
  RETURN_IF_ERROR(ClaimAttemptFolder(folder.AttemptFolder()));
  folder.claim_ = {JoinPath(folder.AttemptFolder(), ".claim-" + RandomHex(8))};
  RETURN_IF_ERROR(CreateMarker(folder.claim_.marker));
  if (IsBucketPath(path)) AbortAbandonedUploads(path);
  RETURN_IF_ERROR(SyncFolder(JoinPath(path, kCheckpointsFolder)));
  RETURN_IF_ERROR(SyncFolder(path));
  return folder;
}

std::string OutputFolder::AttemptFolder() const {
  return AttemptPath(path_, attempt_);
}

std::string OutputFolder::TensorBoardFolder() const {
  return JoinPath(path_, kEventsFolder);
}

absl::StatusOr<KernelChoices> OutputFolder::ReadKernelChoices(
    const std::string& parent_dir) const {
  std::string path = JoinPath(path_, kKernelChoicesName);
  if (!PathExists(path) && !parent_dir.empty())
    path = JoinPath(parent_dir, kKernelChoicesName);
  if (!PathExists(path)) return KernelChoices();
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, 1 << 20));
  return ParseKernelChoices(text, path);
}

absl::Status OutputFolder::KeepKernelChoices(
    const KernelChoices& choices) const {
  const std::string path = JoinPath(path_, kKernelChoicesName);
  const std::string text = FormatKernelChoices(choices);
  if (IsBucketPath(path))
    return InBucket(&Buckets::WriteGuarded, path, text,
                    [this] { return CheckCurrent(); });
  RETURN_IF_ERROR(CheckCurrent());
  return WriteFileDurably(path, text);
}

absl::StatusOr<std::vector<CheckpointFolder>> OutputFolder::ListCheckpoints()
    const {
  ASSIGN_OR_RETURN(std::vector<CheckpointFolder> folders,
                   ListCheckpointFolders(path_));
  std::erase_if(folders, [&](const CheckpointFolder& folder) {
    return folder.attempt > attempt_;
  });
  return folders;
}

absl::Status OutputFolder::CheckIsOurs(const std::string& checkpoint) const {
  ASSIGN_OR_RETURN(const Checkpoint opened,
                   OpenCheckpoint(checkpoint, Verify::kChecksums));
  const std::string& theirs = opened.origin.folder_id;
  if (theirs == id_ || (theirs.empty() && has_checkpoints_without_id_))
    return absl::OkStatus();
  return DataLoss("{} was saved by a job in another output folder.",
                  checkpoint);
}

absl::StatusOr<std::string> OutputFolder::FindCheckpoint(
    std::vector<std::string>& notices) {
  ASSIGN_OR_RETURN(const auto folders, ListCheckpoints());
  absl::Status first_damage;
  for (const auto& [folder, attempt, step] : folders) {
    if (!IsPublishedCheckpoint(folder)) continue;
    absl::Status status = CheckIsOurs(folder);
    if (status.ok()) return folder;
    if (!IsDamage(status)) return status;
    notices.push_back("Passing over a damaged checkpoint: " +
                      MessageOf(status));
    damaged_.insert(folder);
    first_damage.Update(status);
  }
  if (first_damage.ok() &&
      IsAtOrUnder(RealPath(JoinPath(path_, kAdapterLink)),
                  RealPath(JoinPath(path_, kExportsFolder))) &&
      !PathExists(JoinPath(path_, kModelLink))) {
    return FailedPrecondition(
        "{} holds a finished adapter, but no checkpoint to go on from. Choose "
        "another output_dir, with that adapter as model.adapter.",
        path_);
  }
  if (first_damage.ok() && PathExists(JoinPath(path_, kModelLink))) {
    return FailedPrecondition(
        "{} holds a finished model, but no checkpoint to go on from. Choose "
        "another output_dir, with that model as model.path.",
        path_);
  }
  if (first_damage.ok()) return "";
  return DataLoss(
      "Every checkpoint in {} is damaged. Restore one, or choose another "
      "output_dir to start again. The newest: {}",
      path_, MessageOf(first_damage));
}

absl::StatusOr<std::string> OutputFolder::FindCheckpointOf(int step) const {
  ASSIGN_OR_RETURN(const auto folders, ListCheckpoints());
  for (const CheckpointFolder& folder : folders) {
    if (folder.step != step || !IsPublishedCheckpoint(folder.path)) continue;
    absl::Status status = CheckIsOurs(folder.path);
    if (status.ok()) return folder.path;
    if (!IsDamage(status)) return status;
  }
  return "";
}

absl::Status OutputFolder::CheckCurrent() const {
  RETURN_IF_ERROR(claim_.Check());
  ASSIGN_OR_RETURN(const std::vector<int> attempts, ListAttempts(path_));
  if (!attempts.empty() && attempts.front() == attempt_)
    return absl::OkStatus();
  return AttemptClaim::Lost(path_);
}

absl::Status OutputFolder::WatchClaim() const {
  if (!IsBucketPath(path_)) return claim_.Check();
  if (claim_check_.valid()) {
    if (claim_check_.wait_for(std::chrono::seconds(0)) !=
        std::future_status::ready)
      return absl::OkStatus();
    RETURN_IF_ERROR(claim_check_.get());
  }
  claim_check_ = std::async(std::launch::async, [claim = claim_] {
    return WithKeptBucketError(claim.Check());
  });
  return absl::OkStatus();
}

absl::Status OutputFolder::Prune(const Retention& retention) const {
  RETURN_IF_ERROR(CheckCurrent());
  ASSIGN_OR_RETURN(const auto folders, ListCheckpoints());
  const auto is_sound = [&](const std::string& folder) {
    return IsPublishedCheckpoint(folder) && !damaged_.contains(folder);
  };
  // Among those that are here, since a better step may never have been saved.
  ValidationHistory saved;
  const std::map<int, double>& losses = retention.validations.losses();
  for (const auto& [folder, attempt, step] : folders) {
    if (losses.contains(step) && is_sound(folder))
      saved.Add(step, losses.at(step));
  }
  const internal::NeededOutputs needed = NeededByOthers();
  int newer = 0;
  std::set<int> attempts_in_use = {attempt_};
  for (const auto& [folder, attempt, step] : folders) {
    const bool may_be_best =
        saved.IsAmongBest(step, retention.best) ||
        (retention.best > 0 && step < retention.known_from_step);
    const bool is_needed = std::ranges::count(needed.steps(), step) > 0;
    // Other ranks may already be writing the next one.
    bool stays = is_sound(folder)
                     ? newer++ < retention.newest || may_be_best || is_needed
                     : newer == 0;
    if (!stays) {
      ASSIGN_OR_RETURN(const bool unpublished,
                       RemoveFileUnlessHeld(ManifestPath(folder)));
      stays = !unpublished;
    }
    if (stays) {
      attempts_in_use.insert(attempt);
    } else {
      RETURN_IF_ERROR(RemoveRecursively(folder));
    }
  }
  ASSIGN_OR_RETURN(const std::vector<int> attempts, ListAttempts(path_));
  for (const int attempt : attempts) {
    if (attempt < attempt_ && !attempts_in_use.contains(attempt))
      RETURN_IF_ERROR(RemoveRecursively(AttemptPath(path_, attempt)));
  }
  return absl::OkStatus();
}

}  // namespace lockstep
