#pragma once

#include "lockstep/internal/worker_task.pb.h"
#include "worker/backend.h"

namespace lockstep {

// Runs one rank of one start of a job, from opening its inputs to exporting its
// model. It reports how that ended before it lets go of anything, since that
// can wait for other ranks or for a GPU that has hung.
[[noreturn]] void RunAttemptAndExit(const internal::TrainTask& task,
                                    Backend& backend);

}  // namespace lockstep
