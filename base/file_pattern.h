#pragma once

#include <string>
#include <vector>

#include "base/allowed_paths.h"
#include "base/status.h"

namespace lockstep {

// The files that a path stands for, in byte order: a file itself, all that is
// under a folder except hidden names, or the same for each match of a glob.
// Finding none, or more than `max_files`, is an error, and so is a path that
// leaves what is `allowed`, whether or not anything is there.
absl::StatusOr<std::vector<std::string>> ExpandFilePattern(
    const std::string& pattern, int max_files,
    const AllowedPaths& allowed = {});

}  // namespace lockstep
