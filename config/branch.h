#pragma once

#include "base/status.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

// Fills in branch_from.step, and checks that its checkpoint is kept. A branch
// that has saved one of its own no longer needs its parent.
absl::Status ResolveBranch(v1::JobSpec& spec);

}  // namespace lockstep
