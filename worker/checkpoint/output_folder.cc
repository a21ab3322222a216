#include "worker/checkpoint/output_folder.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <sstream>

#include "absl/strings/numbers.h"
#include "base/allowed_paths.h"
#include "base/durable_file.h"
#include "base/file_lock.h"
#include "proto/message_io.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/checkpoint/job_identity.h"

namespace lockstep {
namespace {

constexpr int kRecordVersion = 1;
constexpr const char* kRecordName = "lockstep-output.json";
constexpr const char* kChoicesName = "kernel-choices.txt";
constexpr int kBucketChoicesVersion = 1;
constexpr const char* kBucketChoicesName = "bucket-choices.json";

template <typename Record>
absl::Status ReadVersioned(const std::string& path, int newest_version,
                           std::string_view if_damaged, Record& record) {
  ASSIGN_OR_RETURN(const std::string json, ReadFile(path, 64 << 20));
  if (!FromJson(json, record).ok() || record.format_version() < 1)
    return DataLoss("{} is damaged, so {}.", path, if_damaged);
  if (record.format_version() <= newest_version) return absl::OkStatus();
  return FailedPrecondition(
      "{} has format version {}, but this release reads up to {}. Upgrade "
      "Lockstep.",
      path, record.format_version(), newest_version);
}

absl::StatusOr<internal::BucketChoices> ReadBucketChoices(
    const std::string& path) {
  constexpr std::string_view kIfDamaged =
      "the job's buckets are unknown. Restore it, or remove it to have them "
      "picked again, which may change the rounding";
  internal::BucketChoices choices;
  if (!PathExists(path)) return choices;
  RETURN_IF_ERROR(
      ReadVersioned(path, kBucketChoicesVersion, kIfDamaged, choices));
  for (const auto& [layout, mib] : choices.bucket_mib()) {
    if (!(mib > 0 && mib <= 1e6))
      return DataLoss("{} is damaged, so {}.", path, kIfDamaged);
  }
  return choices;
}

absl::Status Superseded(const std::string& path) {
  return FailedPrecondition(
      "{} was removed, or taken over by a later start of the job, so this one "
      "stops.",
      path);
}

// The numbers of the folder's entries that are named PREFIX-NUMBER, descending.
absl::StatusOr<std::vector<int>> ListNumbered(const std::string& folder,
                                              const std::string& prefix) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder));
  std::vector<int> numbers;
  for (const std::string& name : names) {
    int number = 0;
    if (name.starts_with(prefix) &&
        absl::SimpleAtoi(name.substr(prefix.size()), &number))
      numbers.push_back(number);
  }
  std::ranges::sort(numbers, std::greater());
  return numbers;
}

absl::StatusOr<std::vector<int>> ListAttempts(const std::string& path) {
  return ListNumbered(JoinPath(path, "checkpoints"), "attempt-");
}

std::string AttemptPath(const std::string& path, int attempt) {
  return JoinPath(path, fmt::format("checkpoints/attempt-{:04}", attempt));
}

std::string ModelPrefix(int step) {
  return fmt::format("models/step-{:08}-", step);
}

absl::Status CheckOwner(const std::string& path,
                        const internal::OutputRecord& identity) {
  const std::string record_path = JoinPath(path, kRecordName);
  if (!PathExists(record_path)) {
    for (const char* name : {"metrics.jsonl", "checkpoints", "model"}) {
      std::error_code error;
      if (!std::filesystem::exists(
              std::filesystem::symlink_status(JoinPath(path, name), error)))
        continue;
      return FailedPrecondition(
          "The output folder {} already holds `{}`, which this job did not "
          "write. Choose another output_dir.",
          path, name);
    }
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const std::string difference,
                   OutputFolder::CompareWithRecord(path, identity));
  if (difference.empty()) return absl::OkStatus();
  return FailedPrecondition(
      "The output folder {} belongs to a different job: {}. Undo that change "
      "to resume it, or choose another output_dir.",
      path, difference);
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
  if (last.attempt >= claimant.attempt) return Superseded(path);
  RETURN_IF_ERROR(RemoveRecursively(lock_path));
  return true;
}

absl::Status SignLock(const UniqueFd& lock, const std::string& path,
                      const OutputFolder::Claimant& claimant) {
  if (ftruncate(lock.get(), 0) != 0) return SystemError("lock", path);
  RETURN_IF_ERROR(WriteAll(
      lock.get(), fmt::format("{} {}\n", claimant.job_id, claimant.attempt),
      JoinPath(path, kLockFileName)));
  return fsync(lock.get()) == 0 ? absl::OkStatus() : SystemError("lock", path);
}

}  // namespace

absl::StatusOr<std::string> OutputFolder::CompareWithRecord(
    const std::string& path, const internal::OutputRecord& identity) {
  const std::string record_path = JoinPath(path, kRecordName);
  internal::OutputRecord stored;
  RETURN_IF_ERROR(ReadVersioned(
      record_path, kRecordVersion,
      "the folder's job is unknown. Restore it, or choose another output_dir",
      stored));
  return DescribeDifference(stored, identity);
}

absl::StatusOr<OutputFolder> OutputFolder::Claim(
    const std::string& path, internal::OutputRecord identity,
    const Claimant& claimant) {
  RETURN_IF_ERROR(FileConfinement().Check(path));
  // Once before the lock, so that a stranger's folder does not even gain that.
  RETURN_IF_ERROR(CheckOwner(path, identity));
  ASSIGN_OR_RETURN(const bool taken_over, BreakOwnLock(path, claimant));
  ASSIGN_OR_RETURN(UniqueFd lock, LockFolder(path, "job"));
  RETURN_IF_ERROR(CheckOwner(path, identity));
  RETURN_IF_ERROR(SignLock(lock, path, claimant));
  if (!PathExists(JoinPath(path, kRecordName))) {
    identity.set_format_version(kRecordVersion);
    RETURN_IF_ERROR(WriteFileDurably(JoinPath(path, kRecordName),
                                     ToJson(identity, JsonLayout::kIndented)));
  }
  RETURN_IF_ERROR(CreateFolders(JoinPath(path, "checkpoints")));
  ASSIGN_OR_RETURN(const std::vector<int> attempts, ListAttempts(path));
  OutputFolder folder(path, std::move(lock),
                      attempts.empty() ? 1 : attempts.front() + 1);
  folder.taken_over_ = taken_over;
  // Exclusive, for file systems whose locks do not reach other machines.
  if (mkdir(folder.AttemptFolder().c_str(), 0777) != 0)
    return SystemError("claim", folder.AttemptFolder());
  RETURN_IF_ERROR(SyncFolder(JoinPath(path, "checkpoints")));
  RETURN_IF_ERROR(SyncFolder(path));
  return folder;
}

std::string OutputFolder::CheckpointFolder(const std::string& attempt_folder,
                                           int step) {
  return JoinPath(attempt_folder, fmt::format("step-{:08}", step));
}

std::string OutputFolder::AttemptFolder() const {
  return AttemptPath(path_, attempt_);
}

std::string OutputFolder::MetricsPath() const {
  return JoinPath(path_, "metrics.jsonl");
}

std::string OutputFolder::TensorBoardFolder() const {
  return JoinPath(path_, "tensorboard");
}

absl::StatusOr<KernelChoices> OutputFolder::ReadKernelChoices() const {
  const std::string path = JoinPath(path_, kChoicesName);
  if (!PathExists(path)) return KernelChoices();
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, 1 << 20));
  return ParseKernelChoices(text, path);
}

absl::Status OutputFolder::KeepKernelChoices(
    const KernelChoices& choices) const {
  RETURN_IF_ERROR(CheckCurrent());
  return WriteFileDurably(JoinPath(path_, kChoicesName),
                          FormatKernelChoices(choices));
}

absl::StatusOr<double> OutputFolder::ReadBucketChoice(
    const std::string& layout) const {
  ASSIGN_OR_RETURN(internal::BucketChoices choices,
                   ReadBucketChoices(JoinPath(path_, kBucketChoicesName)));
  return (*choices.mutable_bucket_mib())[layout];
}

absl::Status OutputFolder::KeepBucketChoice(const std::string& layout,
                                            double mib) const {
  const std::string path = JoinPath(path_, kBucketChoicesName);
  ASSIGN_OR_RETURN(internal::BucketChoices choices, ReadBucketChoices(path));
  choices.set_format_version(kBucketChoicesVersion);
  (*choices.mutable_bucket_mib())[layout] = mib;
  RETURN_IF_ERROR(CheckCurrent());
  return WriteFileDurably(path, ToJson(choices, JsonLayout::kIndented));
}

// By attempt first: what a later attempt saves replaces any higher step of an
// earlier one, which it must have found damaged.
absl::StatusOr<std::vector<std::string>> OutputFolder::ListCheckpoints() const {
  ASSIGN_OR_RETURN(const std::vector<int> attempts, ListAttempts(path_));
  std::vector<std::string> folders;
  for (const int attempt : attempts) {
    if (attempt > attempt_) continue;
    ASSIGN_OR_RETURN(const std::vector<int> steps,
                     ListNumbered(AttemptPath(path_, attempt), "step-"));
    for (const int step : steps)
      folders.push_back(CheckpointFolder(AttemptPath(path_, attempt), step));
  }
  return folders;
}

absl::StatusOr<std::string> OutputFolder::FindCheckpoint(
    std::vector<std::string>& notices) {
  ASSIGN_OR_RETURN(const std::vector<std::string> folders, ListCheckpoints());
  absl::Status first_damage;
  for (const std::string& folder : folders) {
    if (!IsPublishedCheckpoint(folder)) continue;
    absl::Status status = OpenCheckpoint(folder, Verify::kChecksums).status();
    if (status.ok()) return folder;
    if (absl::IsFailedPrecondition(status) || absl::IsPermissionDenied(status))
      return status;
    notices.push_back("Passing over a damaged checkpoint: " +
                      MessageOf(status));
    damaged_.insert(folder);
    first_damage.Update(status);
  }
  if (first_damage.ok() && PathExists(JoinPath(path_, "model"))) {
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

absl::Status OutputFolder::CheckCurrent() const {
  ASSIGN_OR_RETURN(const std::vector<int> attempts, ListAttempts(path_));
  if (!attempts.empty() && attempts.front() == attempt_)
    return absl::OkStatus();
  return Superseded(path_);
}

absl::Status OutputFolder::Prune(int keep) const {
  RETURN_IF_ERROR(CheckCurrent());
  ASSIGN_OR_RETURN(const std::vector<std::string> folders, ListCheckpoints());
  bool past_newest = false;
  for (const std::string& folder : folders) {
    const bool published =
        IsPublishedCheckpoint(folder) && !damaged_.contains(folder);
    past_newest = past_newest || published;
    // Other ranks may already be writing the next one.
    if (!past_newest || (published && keep-- > 0)) continue;
    RETURN_IF_ERROR(RemoveCheckpoint(folder));
  }
  ASSIGN_OR_RETURN(const std::vector<int> attempts, ListAttempts(path_));
  for (const int attempt : attempts) {
    if (attempt >= attempt_) continue;
    const std::string folder = AttemptPath(path_, attempt);
    ASSIGN_OR_RETURN(const std::vector<int> steps,
                     ListNumbered(folder, "step-"));
    if (steps.empty()) RETURN_IF_ERROR(RemoveRecursively(folder));
  }
  return absl::OkStatus();
}

bool OutputFolder::HasModel(int step) const {
  std::error_code error;
  const std::string link = JoinPath(path_, "model");
  return PathExists(link) && std::filesystem::read_symlink(link, error)
                                 .string()
                                 .starts_with(ModelPrefix(step));
}

absl::Status OutputFolder::PublishModel(
    int step,
    const std::function<absl::Status(const std::string&)>& write) const {
  const std::string name =
      fmt::format("{}attempt-{:04}", ModelPrefix(step), attempt_);
  const std::string models = JoinPath(path_, "models");
  const std::string partial =
      JoinPath(models, fmt::format(".partial-{}", attempt_));
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(models));
  RETURN_IF_ERROR(CheckCurrent());
  for (const std::string& left_over : names) {
    if (left_over.starts_with(".partial"))
      RETURN_IF_ERROR(RemoveRecursively(JoinPath(models, left_over)));
  }
  RETURN_IF_ERROR(write(partial));
  RETURN_IF_ERROR(CheckCurrent());
  RETURN_IF_ERROR(RenameDurably(partial, JoinPath(path_, name)));
  return ReplaceSymlink(JoinPath(path_, "model"), name);
}

}  // namespace lockstep
