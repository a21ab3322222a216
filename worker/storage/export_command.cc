#include "worker/storage/export_command.h"

#include <unistd.h>

#include <algorithm>
#include <mutex>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "base/buckets.h"
#include "base/durable_file.h"
#include "base/file_lock.h"
#include "base/secrets.h"
#include "base/signals.h"
#include "base/text.h"
#include "store/lease.h"
#include "worker/storage/kept_model.h"

namespace lockstep {
namespace {

constexpr int kStagingIdBytes = 4;

// Those that a killed export left. One that is being written is locked.
void RemoveAbandonedStaging(const std::string& prefix) {
  const std::string parent = ParentFolder(prefix);
  const auto names = ListFolder(parent);
  if (!names.ok()) return;
  for (const std::string& name : *names) {
    const std::string path = JoinPath(parent, name);
    if (!path.starts_with(prefix)) continue;
    const std::string id = path.substr(prefix.size());
    if (std::ssize(id) == int64_t{2} * kStagingIdBytes &&
        std::ranges::all_of(id, absl::ascii_isxdigit) &&
        RemoveFileUnlessHeld(JoinPath(path, kLockFileName)).value_or(false))
      RemoveRecursively(path).IgnoreError();
  }
}

absl::Status NotEmpty(const internal::ExportTask& task) {
  return FailedPrecondition(
      "{} exists, and is not an empty folder. Choose another --to.", task.to());
}

// A lock that nobody renews shows that the files are a killed export's.
absl::StatusOr<UniqueFd> TakeEmptyPrefix(const internal::ExportTask& task,
                                         const std::string& to) {
  const std::string lock_path = JoinPath(to, kExportLockName);
  if (PathExists(lock_path)) {
    ASSIGN_OR_RETURN(const UniqueFd lapsed,
                     InBucket(&Buckets::Lock, lock_path, "export"));
    if (!IsFinishedExport(to)) RETURN_IF_ERROR(RemoveRecursively(to));
  }
  if (PathExists(to)) return NotEmpty(task);
  return InBucket(&Buckets::Lock, lock_path, "export");
}

// A bucket has no renames, so the files are written in their place.
absl::Status ExportToBucket(const internal::ExportTask& task,
                            const std::string& to) {
  ASSIGN_OR_RETURN(const UniqueFd lock, TakeEmptyPrefix(task, to));
  const StopSignalListener listener([&](int /*count*/) {
    RemoveRecursively(to).IgnoreError();
    ReleaseAllLeases();
    _exit(1);
  });
  absl::Cleanup remove = [&] { RemoveRecursively(to).IgnoreError(); };
  ASSIGN_OR_RETURN(const KeptModel kept,
                   KeptModel::Open(task.output_dir(), task.checkpoint()));
  if (!kept.notice.empty()) fmt::print(stderr, "{}\n", kept.notice);
  RETURN_IF_ERROR(ExportModel(kept.values, kept.job, kept.files, {}, to));
  std::move(remove).Cancel();
  fmt::print(stderr, "The model of step {} is in {}\n", kept.step,
             OneLine(task.to()));
  return absl::OkStatus();
}

}  // namespace

absl::Status ExportCheckpoint(const internal::ExportTask& task) {
  const std::string to = RealPath(task.to());
  if (IsBucketPath(to)) return ExportToBucket(task, to);
  if (PathExists(to) &&
      !(IsFolder(to) &&
        ListFolder(to).value_or(std::vector<std::string>(1)).empty()))
    return NotEmpty(task);
  const std::string prefix = to + ".partial-";
  RemoveAbandonedStaging(prefix);
  const std::string staging = prefix + RandomHex(kStagingIdBytes);
  const std::string model = JoinPath(staging, "model");
  // So that a model that is being removed is never put in place.
  std::mutex staging_mutex;
  const StopSignalListener listener([&](int /*count*/) {
    const std::lock_guard removing(staging_mutex);
    // The writer may add a file meanwhile.
    for (int tries = 0; tries < 10; ++tries) {
      if (RemoveRecursively(staging).ok()) break;
    }
    _exit(1);
  });
  const absl::Cleanup remove = [&] {
    const std::lock_guard removing(staging_mutex);
    RemoveRecursively(staging).IgnoreError();
  };

  ASSIGN_OR_RETURN(const KeptModel kept,
                   KeptModel::Open(task.output_dir(), task.checkpoint()));
  if (!kept.notice.empty()) fmt::print(stderr, "{}\n", kept.notice);
  std::unique_lock changing(staging_mutex);
  RETURN_IF_ERROR(CreateFolders(model));
  // A file system without locks can still take an export.
  const auto lock = TryLock(JoinPath(staging, kLockFileName));
  changing.unlock();
  RETURN_IF_ERROR(ExportModel(kept.values, kept.job, kept.files, {}, model));
  changing.lock();
  RETURN_IF_ERROR(RenameDurably(model, to));
  fmt::print(stderr, "The model of step {} is in {}\n", kept.step,
             OneLine(task.to()));
  return absl::OkStatus();
}

}  // namespace lockstep
