#pragma once

#include "worker/engine/objective/objective.h"

namespace lockstep {

// The divergence from a teacher's probabilities, mixed with the cross-entropy.
// The context's teacher must have run on the same micro-batch.
std::unique_ptr<Objective> CreateDistillationObjective(const Workload& work);

}  // namespace lockstep
