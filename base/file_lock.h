#pragma once

#include <string>

#include "base/file.h"
#include "base/status.h"

namespace lockstep {

inline constexpr const char* kLockFileName = ".lock";

// Makes this process the only user of `folder`, creating it if need be, until
// the descriptor closes or the process dies. `holder` names the kind of process
// in the error that a second one gets.
absl::StatusOr<UniqueFd> LockFolder(const std::string& folder,
                                    std::string_view holder);

// Both make this process the only holder of the lock file at `path`, which its
// holder may remove. The second fails where the first would wait.
absl::StatusOr<UniqueFd> WaitForLock(const std::string& path);
absl::StatusOr<UniqueFd> TryLock(const std::string& path);

// Keeps RemoveFileUnlessHeld from a file while the descriptor is open. Any
// number of readers may hold it. Errors: NOT_FOUND if it is being removed.
absl::StatusOr<UniqueFd> HoldFile(const std::string& path);
// Says whether the file is gone. A file system without locks holds none.
absl::StatusOr<bool> RemoveFileUnlessHeld(const std::string& path);

}  // namespace lockstep
