#pragma once

#include <string>
#include <vector>

#include "base/status.h"

namespace lockstep {

// The files that a path stands for, in byte order: a file itself, all that is
// under a folder except hidden names, or the same for each match of a glob.
// Finding none, or more than `max_files`, is an error.
absl::StatusOr<std::vector<std::string>> ExpandFilePattern(
    const std::string& pattern, int max_files);

}  // namespace lockstep
