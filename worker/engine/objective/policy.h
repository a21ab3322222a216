#pragma once

#include "worker/engine/objective/objective.h"

namespace lockstep {

// The clipped policy gradient of PPO and GRPO, on a batch's sampler_logprobs
// and advantages.
std::unique_ptr<Objective> CreatePolicyObjective(const Workload& work,
                                                 MemoryPlan& plan);

}  // namespace lockstep
