// `lockstep eval` and `lockstep sample`. Both print on standard output.
#pragma once

#include "kernels/device.h"
#include "lockstep/internal/worker_task.pb.h"

namespace lockstep {

absl::Status Evaluate(const internal::EvalTask& task, Device& device);

absl::Status Sample(const internal::SampleTask& task, Device& device);

}  // namespace lockstep
