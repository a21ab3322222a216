#pragma once

#include <string>

#include "base/allowed_paths.h"
#include "server/cluster/user_policy.h"

namespace lockstep {

// docs/sharing.md describes the file. Its folders must lie within `allowed`.
// Errors: INVALID_ARGUMENT, which names the line.
absl::StatusOr<UserPolicy> ReadPolicyFile(const std::string& path,
                                          const AllowedPaths& allowed);

}  // namespace lockstep
