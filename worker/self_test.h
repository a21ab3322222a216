// A device's kernels against the FP64 reference.
#pragma once

#include "kernels/device.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

// `lockstep selftest`: the whole suite, with a line on standard output for each
// case. It goes on past failures.
absl::Status RunSelfTest(Device& device);

// Each op that the job will use, at the model's widths but on few tokens. The
// error names the op.
absl::Status CheckKernelsOf(const v1::ResolvedJob& job, Device& device);

}  // namespace lockstep
