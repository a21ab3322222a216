#pragma once

#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

// The key of the SharedValue that carries a RolloutChunk to a worker.
inline constexpr const char* kRolloutsKey = "rollouts";

// Whether the job is sent each step's rollouts, and reads no data.
inline bool TakesRollouts(const v1::JobSpec& spec) {
  return spec.training().objective() == v1::TrainingSpec::OBJECTIVE_POLICY;
}

}  // namespace lockstep
