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

// Waits until this process alone holds the lock file at `path`.
absl::StatusOr<UniqueFd> WaitForLock(const std::string& path);

}  // namespace lockstep
