#pragma once

#include "lockstep/v1/job_spec.pb.h"
#include "lockstep/v1/plan.pb.h"
#include "plan/hardware.h"

namespace lockstep {

// Settles the micro-batch size, sharding and recomputation that a resolved job
// left open, with the fastest choice that fits the hardware or else the
// smallest, and says what the job then needs.
v1::Plan FitJob(v1::ResolvedJob& job, const Hardware& hardware);

}  // namespace lockstep
