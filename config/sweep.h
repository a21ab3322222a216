#pragma once

#include <string>
#include <vector>

#include "config/job_file.h"

namespace lockstep {

inline constexpr size_t kMaxSweepJobs = 1000;

// A job for each combination of the axes' values, the last axis changing
// fastest. An axis is KEY=VALUE,VALUE..., where a value is an override's. Each
// job gets a name, and a folder within the file's output_dir, from its values.
// An axis may change what the file says, but not an override or another axis.
absl::StatusOr<std::vector<JobFile>> ExpandSweep(
    const std::string& path, const std::vector<std::string>& overrides,
    const std::vector<std::string>& axes);

}  // namespace lockstep
