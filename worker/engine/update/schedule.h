#pragma once

#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

// The share of the peak learning rate that `step` (from 1) uses. Warm-up
// reaches the peak at its last step. A decay starts at the peak and would reach
// its end one step after the last, so no step is wasted on a rate of 0.
double ScheduleFactor(const v1::ScheduleSpec& schedule, int step,
                      int total_steps);

}  // namespace lockstep
