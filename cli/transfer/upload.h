#pragma once

#include <vector>

#include "cli/client.h"

namespace lockstep::cli {

// Sends the coordinator those of the jobs' local files that it lacks.
absl::StatusOr<v1::Uploads> UploadLocalFiles(const Client& api,
                                             const std::vector<JobFile>& jobs);

}  // namespace lockstep::cli
