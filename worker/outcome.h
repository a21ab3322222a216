#pragma once

#include "base/status.h"
#include "lockstep/internal/worker_task.pb.h"

namespace lockstep {

// How a task ended and, by the status's blame or else its code, whose fault an
// error is.
internal::WorkerOutcome OutcomeOf(const absl::Status& status);

// Tells the process that started this one, and returns the status to exit with.
int ReportOutcome(const internal::WorkerOutcome& outcome, bool log_failure);

}  // namespace lockstep
