// Which of a dataset repository's files hold a split, as `datasets` decides it.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "base/status.h"

namespace lockstep {

// `card` is the repository's README.md, or "". With no `config`, it takes the
// default one.
absl::StatusOr<std::vector<std::string>> FilesOfSplit(
    const std::set<std::string>& files, const std::string& card,
    const std::string& config, const std::string& split);

}  // namespace lockstep
