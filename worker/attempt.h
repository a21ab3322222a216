#pragma once

#include "kernels/device.h"
#include "lockstep/internal/worker_task.pb.h"

namespace lockstep {

// Runs one rank of one start of a job, from opening its inputs to exporting its
// model, and says how that ended.
internal::WorkerOutcome RunAttempt(const internal::TrainTask& task,
                                   Device& device);

}  // namespace lockstep
