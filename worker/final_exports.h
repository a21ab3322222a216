#pragma once

#include <string>

#include "worker/coordinator_link.h"
#include "worker/job_inputs.h"
#include "worker/storage/metrics/metrics_file.h"

namespace lockstep {

// What rank 0 has once a job has taken and saved its last step.
struct FinishedJob {
  const v1::JobSpec& spec;
  const JobInputs& inputs;
  const OutputFolder& folder;
  const MetricsFile& metrics;
  CoordinatorLink& link;
  int last_step;
  std::string last_checkpoint;
};

// Exports `model`, which under a patience is the best step's, and `best`, which
// keep_best asks for. `adapter` comes first, and under `export.merged: false`
// takes the place of `model`. An export that is there already is only checked,
// and those that are superseded are removed. Returns the step that it delivers.
absl::StatusOr<int> PublishFinalExports(const FinishedJob& job);

}  // namespace lockstep
