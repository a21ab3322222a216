#pragma once

#include "worker/coordinator_link.h"
#include "worker/job_inputs.h"
#include "worker/storage/checkpoint/checkpoint_saver.h"

namespace lockstep {

// What a rank has once its attempt is set up.
struct ReadyRank {
  const internal::TrainTask& task;
  const JobInputs& inputs;
  Device& device;
  Trainer& trainer;
  CheckpointSaver& saver;
  CoordinatorLink& link;
  // Rank 0 alone has these two.
  const OutputFolder* output;
  MetricsFile* metrics_file;
};

}  // namespace lockstep
