#include "base/file_lock.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <thread>

#include "base/buckets.h"
#include "base/file_stamp.h"
#include "base/stopwatch.h"

namespace lockstep {
namespace {

absl::StatusOr<UniqueFd> TakeLockFile(const std::string& path, int operation) {
  while (true) {
    ASSIGN_OR_RETURN(UniqueFd fd, OpenFile(path, O_RDWR | O_CREAT));
    if (flock(fd.get(), operation) != 0) return SystemError("lock", path);
    if (IsFileAt(fd, path)) return fd;
  }
}

bool IsLockedByAnother(const UniqueFd& fd, int operation) {
  return flock(fd.get(), operation | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

}  // namespace

absl::StatusOr<UniqueFd> LockFolder(const std::string& folder,
                                    std::string_view holder) {
  RETURN_IF_ERROR(CreateFolders(folder));
  // NFS locks only files that are open for writing, so not the folder itself.
  const std::string path = JoinPath(folder, kLockFileName);
  ASSIGN_OR_RETURN(UniqueFd fd, OpenFile(path, O_RDWR | O_CREAT));
  // A holder that was just killed keeps the lock until its memory is freed.
  for (const Stopwatch waited; waited.Seconds() < 2;
       std::this_thread::sleep_for(std::chrono::milliseconds(20))) {
    if (flock(fd.get(), LOCK_EX | LOCK_NB) == 0) return fd;
    if (errno != EWOULDBLOCK) return SystemError("lock", path);
  }
  return FailedPrecondition(
      "{} is in use by another {}. Stop that one, or choose another folder.",
      folder, holder);
}

absl::StatusOr<UniqueFd> WaitForLock(const std::string& path) {
  return TakeLockFile(path, LOCK_EX);
}

absl::StatusOr<UniqueFd> TryLock(const std::string& path) {
  return TakeLockFile(path, LOCK_EX | LOCK_NB);
}

absl::StatusOr<UniqueFd> HoldFile(const std::string& path) {
  if (IsBucketPath(path)) return InBucket(&Buckets::Hold, path);
  ASSIGN_OR_RETURN(UniqueFd fd, OpenToRead(path));
  if (!IsLockedByAnother(fd, LOCK_SH) && IsFileAt(fd, path)) return fd;
  return Error(absl::StatusCode::kNotFound, "{} was removed just now.", path);
}

absl::StatusOr<bool> RemoveFileUnlessHeld(const std::string& path) {
  if (IsBucketPath(path)) {
    ASSIGN_OR_RETURN(const bool is_held, InBucket(&Buckets::IsHeld, path));
    if (is_held) return false;
  }
  // NFS locks only files that are open for writing.
  const absl::StatusOr<UniqueFd> fd = OpenFile(path, O_RDWR | O_NONBLOCK);
  if (fd.ok() && IsLockedByAnother(*fd, LOCK_EX)) return false;
  RETURN_IF_ERROR(RemoveRecursively(path));
  return true;
}

}  // namespace lockstep
