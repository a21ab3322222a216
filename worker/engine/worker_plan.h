#pragma once

#include <optional>

#include "worker/engine/layers/gated_delta.h"
#include "worker/engine/objective/objective.h"
#include "worker/engine/update/adamw_rule.h"

namespace lockstep {

// A teacher has no scales for FP8, and runs as it would in `eval`.
inline Workload TeachersWorkload(Workload student) {
  student.fp8 = false;
  student.offloads = false;
  return student;
}

// All of a worker's memory: the model's, with the state that the update rule
// declares and the objective's buffers, and any teacher's.
// Ownership: borrows the description's parameters.
struct WorkerPlan {
  WorkerPlan(const ModelDescription& model, const Workload& work)
      : memory(model, work, AdamWRule::kStateNames),
        objective(Objective::Create(work, memory)) {
    AddDeltaWorkspace(model, work, memory);
    if (!model.teacher) return;
    teacher = MemoryPlan(*model.teacher, TeachersWorkload(work),
                         /*state_names=*/{});
    AddDeltaWorkspace(*model.teacher, work, *teacher);
  }

  int64_t bytes() const {
    return memory.bytes() + (teacher ? teacher->bytes() : 0);
  }

  MemoryPlan memory;
  std::optional<MemoryPlan> teacher;  // An arena of its own.
  std::unique_ptr<Objective> objective;
};

// Without a teacher's.
inline MemoryPlan PlanMemory(const ModelDescription& model,
                             const Workload& work) {
  return WorkerPlan(model, work).memory;
}

}  // namespace lockstep
