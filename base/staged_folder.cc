#include "base/staged_folder.h"

#include <unistd.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "base/durable_file.h"
#include "base/file_lock.h"
#include "base/secrets.h"

namespace lockstep {
namespace {

constexpr int kStagingIdBytes = 4;

// One that is being written is locked.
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

}  // namespace

absl::StatusOr<std::unique_ptr<StagedFolder>> StagedFolder::Create(
    const std::string& to) {
  std::unique_ptr<StagedFolder> folder(new StagedFolder);
  const std::string& real = folder->to_ = RealPath(to);
  const std::string prefix = real + ".partial-";
  folder->staging_ = prefix + RandomHex(kStagingIdBytes);
  if (PathExists(real) &&
      !(IsFolder(real) &&
        ListFolder(real).value_or(std::vector<std::string>(1)).empty()))
    return FailedPrecondition(
        "{} exists, and is not an empty folder. Choose another --to.", to);
  RemoveAbandonedStaging(prefix);
  folder->listener_.emplace([self = folder.get()](int /*count*/) {
    const std::lock_guard removing(self->mutex_);
    // The writer may add a file meanwhile.
    for (int tries = 0; tries < 10; ++tries) {
      if (RemoveRecursively(self->staging_).ok()) break;
    }
    _exit(1);
  });
  const std::lock_guard creating(folder->mutex_);
  RETURN_IF_ERROR(CreateFolders(folder->path()));
  // A file system without locks can still take the folder.
  if (auto lock = TryLock(JoinPath(folder->staging_, kLockFileName)); lock.ok())
    folder->lock_ = *std::move(lock);
  return folder;
}

StagedFolder::~StagedFolder() {
  const std::lock_guard removing(mutex_);
  lock_ = {};  // NFS keeps a folder that has an open file.
  RemoveRecursively(staging_).IgnoreError();
}

absl::Status StagedFolder::Commit() {
  const std::lock_guard moving(mutex_);
  return RenameDurably(path(), to_);
}

}  // namespace lockstep
