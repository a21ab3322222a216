#pragma once

#include <string>

#include "fit/hardware.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

// What to change in a job that does not fit: the least change that keeps what
// it learns, and the least that does not but needs no more workers. `given`
// stands in for the job's spec.
std::string Remedy(const v1::ResolvedJob& job, const v1::JobSpec& given,
                   const Hardware& hardware);

}  // namespace lockstep
