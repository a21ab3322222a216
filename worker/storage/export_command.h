#pragma once

#include "base/status.h"
#include "lockstep/internal/worker_task.pb.h"

namespace lockstep {

// `lockstep export`. It writes the task's folder whole, or not at all, and
// always merges. On a stop signal, which the caller must have blocked, it
// removes what it has written and ends the process.
absl::Status ExportCheckpoint(const internal::ExportTask& task);

}  // namespace lockstep
