#pragma once

#include <functional>

#include "config/resolve.h"

namespace lockstep {

// Resolves a submitted job and, if asked, reads the first records of its data.
// It reads only what is `allowed`, and may wait for the Hub until `cancelled`.
absl::StatusOr<Resolution> AdmitJob(const v1::JobSpec& spec,
                                    const AllowedPaths& allowed,
                                    bool check_first_records,
                                    const std::function<bool()>& cancelled);

}  // namespace lockstep
