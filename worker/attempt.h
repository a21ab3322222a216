#pragma once

#include "lockstep/internal/worker_task.pb.h"
#include "worker/backend.h"

namespace lockstep {

// Runs one rank of one start of a job, from opening its inputs to exporting its
// model, and says how that ended.
internal::WorkerOutcome RunAttempt(const internal::TrainTask& task,
                                   Backend& backend);

}  // namespace lockstep
