#include "base/file_lock.h"

#include <fcntl.h>
#include <sys/file.h>

#include <cerrno>
#include <thread>

#include "base/stopwatch.h"

namespace lockstep {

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
  ASSIGN_OR_RETURN(UniqueFd fd, OpenFile(path, O_RDWR | O_CREAT));
  if (flock(fd.get(), LOCK_EX) != 0) return SystemError("lock", path);
  return fd;
}

}  // namespace lockstep
