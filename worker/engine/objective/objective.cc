#include "worker/engine/objective/objective.h"

#include "worker/engine/objective/distillation.h"
#include "worker/engine/objective/next_token.h"
#include "worker/engine/objective/policy.h"
#include "worker/engine/objective/preference.h"

namespace lockstep {

StepTotals& StepTotals::operator+=(const StepTotals& other) {
  loss_sum += other.loss_sum;
  gradient_squares += other.gradient_squares;
  stop_votes += other.stop_votes;
  for (size_t i = 0; i < objective.size(); ++i)
    objective[i] += other.objective[i];
  return *this;
}

std::unique_ptr<Objective> Objective::Create(const Workload& work,
                                             MemoryPlan& plan) {
  if (work.has_pairs) return CreatePreferenceObjective(work, plan);
  if (work.training.objective() == v1::TrainingSpec::OBJECTIVE_POLICY)
    return CreatePolicyObjective(work, plan);
  if (work.training.objective() == v1::TrainingSpec::OBJECTIVE_DISTILL)
    return CreateDistillationObjective(work);
  return std::make_unique<NextTokenObjective>();
}

}  // namespace lockstep
