#pragma once

#include "worker/engine/objective/objective.h"

namespace lockstep {

PreferenceLoss::Formula FormulaOf(const v1::TrainingSpec& training);

// DPO, ORPO and SimPO. Their records are pairs, and a pair's score is its
// chosen answer's log-probability less its rejected one's.
std::unique_ptr<Objective> CreatePreferenceObjective(const Workload& work,
                                                     MemoryPlan& plan);

}  // namespace lockstep
