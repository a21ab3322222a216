#pragma once

#include "worker/coordinator_link.h"
#include "worker/job_inputs.h"

namespace lockstep {

// Rank 0 calls this before it trains on from `step`. It refuses a job whose
// disk cannot hold what is certain to be written, and warns if it cannot hold
// what may be. A restart is only warned, since space may be freed in time.
absl::Status CheckDiskSpace(const internal::TrainTask& task,
                            const JobInputs& inputs, int step,
                            CoordinatorLink& link);

}  // namespace lockstep
