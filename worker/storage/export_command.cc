#include "worker/storage/export_command.h"

#include <unistd.h>

#include "absl/cleanup/cleanup.h"
#include "base/allowed_paths.h"
#include "base/buckets.h"
#include "base/cache_folder.h"
#include "base/staged_folder.h"
#include "base/text.h"
#include "hub/hub_settings.h"
#include "store/lease.h"
#include "worker/storage/kept_model.h"

namespace lockstep {
namespace {

void ConfineExport(const internal::ExportTask& task) {
  if (task.allowed_paths().empty()) return;
  std::vector<std::string> folders(task.allowed_paths().begin(),
                                   task.allowed_paths().end());
  folders.push_back(CacheFolder());
  if (const auto hub = HubSettings::FromEnvironment(); hub.ok())
    folders.push_back(hub->cache_folder);
  ConfineFiles(AllowedPaths(folders));
}

// Returns the step.
absl::StatusOr<int> WriteKeptModel(const internal::ExportTask& task,
                                   const std::string& folder) {
  ASSIGN_OR_RETURN(const KeptModel kept,
                   KeptModel::Open(task.output_dir(), task.checkpoint()));
  if (!kept.notice.empty() && !task.quiet())
    fmt::print(stderr, "{}\n", kept.notice);
  RETURN_IF_ERROR(ExportModel(kept.values, kept.job, kept.files,
                              {.adapter_only = task.only_adapter()}, folder));
  return kept.step;
}

absl::StatusOr<int> ExportToFolder(const internal::ExportTask& task) {
  ASSIGN_OR_RETURN(const auto folder, StagedFolder::Create(task.to()));
  ASSIGN_OR_RETURN(const int step, WriteKeptModel(task, folder->path()));
  RETURN_IF_ERROR(folder->Commit());
  return step;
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
  if (PathExists(to))
    return FailedPrecondition(
        "{} exists, and is not an empty folder. Choose another --to.",
        task.to());
  return InBucket(&Buckets::Lock, lock_path, "export");
}

// A bucket has no renames, so the files are written in their place.
absl::StatusOr<int> ExportToBucket(const internal::ExportTask& task,
                                   const std::string& to) {
  ASSIGN_OR_RETURN(const UniqueFd lock, TakeEmptyPrefix(task, to));
  const StopSignalListener listener([&](int /*count*/) {
    RemoveRecursively(to).IgnoreError();
    ReleaseAllLeases();
    _exit(1);
  });
  absl::Cleanup remove = [&] { RemoveRecursively(to).IgnoreError(); };
  ASSIGN_OR_RETURN(const int step, WriteKeptModel(task, to));
  std::move(remove).Cancel();
  return step;
}

}  // namespace

absl::Status ExportCheckpoint(const internal::ExportTask& task) {
  ConfineExport(task);
  const std::string to = RealPath(task.to());
  ASSIGN_OR_RETURN(const int step, IsBucketPath(to) ? ExportToBucket(task, to)
                                                    : ExportToFolder(task));
  if (!task.quiet())
    fmt::print(stderr, "The model of step {} is in {}\n", step,
               OneLine(task.to()));
  return absl::OkStatus();
}

}  // namespace lockstep
