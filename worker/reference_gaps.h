// What DPO needs of the starting model. It is computed before the first step
// and kept in the output folder, so that no second model is ever in memory.
#pragma once

#include "worker/coordinator_link.h"
#include "worker/engine/trainer.h"
#include "worker/job_inputs.h"
#include "worker/storage/output_folder.h"

namespace lockstep {

struct ReferenceScoring {
  const v1::JobSpec& spec;
  int rank;
  JobInputs& inputs;
  Trainer& trainer;
  Device& device;
  const OutputFolder* folder;  // Rank 0 alone has it.
  CoordinatorLink& link;
};

// Fills in the data's gaps for every pair that the job will train or validate
// on. All ranks must call it together, and load the trainer afterwards. Errors:
// CANCELLED if a rank was asked to stop. What was computed is kept.
absl::Status FindReferenceGaps(const ReferenceScoring& scoring);

}  // namespace lockstep
