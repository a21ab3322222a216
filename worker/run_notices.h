// Signs that a run is not the one that its owner had in mind.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lockstep/v1/job.pb.h"

namespace lockstep {

// `resumed` is the step that the job goes on from, as it was taken.
std::vector<std::string> ScheduleNotices(
    const v1::JobSpec& spec, int total_steps,
    const std::optional<v1::StepMetrics>& resumed);

// For a job that has ended; or "".
std::string LossNotice(const v1::StepMetrics& first,
                       const v1::StepMetrics& last);

}  // namespace lockstep
