#pragma once

#include <optional>

#include "data/job_data.h"
#include "fit/hardware.h"

namespace lockstep::cli {

// Chooses the length and batch that the job leaves open, as its first attempt
// would on `hardware`. With none, memory sets no limit. The job's files must be
// on this machine.
absl::Status SizeLocally(v1::ResolvedJob& job, const DataOptions& options,
                         const std::optional<Hardware>& hardware);

}  // namespace lockstep::cli
