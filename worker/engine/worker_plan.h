#pragma once

#include "worker/engine/objective/objective.h"
#include "worker/engine/update/adamw_rule.h"

namespace lockstep {

// All of a worker's memory: the model's, with the state that the update rule
// declares and the objective's buffers.
// Ownership: borrows the description's parameters.
struct WorkerPlan {
  WorkerPlan(const ModelDescription& model, const Workload& work)
      : memory(model, work, AdamWRule::kStateNames),
        objective(Objective::Create(work, memory)) {}

  MemoryPlan memory;
  std::unique_ptr<Objective> objective;
};

inline MemoryPlan PlanMemory(const ModelDescription& model,
                             const Workload& work) {
  return WorkerPlan(model, work).memory;
}

}  // namespace lockstep
