// One worker's steps on random tokens, with no coordinator, data or output.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kernels/device.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

struct LoneJob {
  v1::ResolvedJob job;
  double trained_share = 1;  // The rest of each sequence is a prompt.
};

// From PROGRAM MODEL SEQUENCES LENGTH [CHANGES [TRAINED_SHARE]]. MODEL is a
// preset or a folder with a config.json, and CHANGES a JobSpec in protobuf's
// text format.
absl::StatusOr<LoneJob> JobFrom(std::vector<std::string> arguments);

// The seconds of each of `steps` steps, in order. `before_each` is called
// first.
absl::StatusOr<std::vector<double>> TimeSteps(
    const LoneJob& lone, Device& device, int steps, bool load_weights,
    const std::function<void()>& before_each);

}  // namespace lockstep
