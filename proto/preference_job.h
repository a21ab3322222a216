// What the objectives that train on preference pairs mean for the rest of a
// job.
#pragma once

#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

// Whether its records are pairs of answers, which a batch then counts.
inline bool HoldsPairs(const v1::JobSpec& spec) {
  const v1::TrainingSpec::Objective objective = spec.training().objective();
  return objective == v1::TrainingSpec::OBJECTIVE_DPO ||
         objective == v1::TrainingSpec::OBJECTIVE_ORPO ||
         objective == v1::TrainingSpec::OBJECTIVE_SIMPO;
}

// Whether its rewards are measured against the model that it started from.
inline bool HasReferenceModel(const v1::JobSpec& spec) {
  return spec.training().objective() == v1::TrainingSpec::OBJECTIVE_DPO;
}

inline double BetaOf(const v1::TrainingSpec& training) {
  switch (training.objective()) {
    case v1::TrainingSpec::OBJECTIVE_ORPO:
      return training.orpo().beta();
    case v1::TrainingSpec::OBJECTIVE_SIMPO:
      return training.simpo().beta();
    default:
      return training.dpo().beta();
  }
}

// The weight in the loss of the chosen answers' mean cross-entropy.
inline double SftWeightOf(const v1::TrainingSpec& training) {
  return training.objective() == v1::TrainingSpec::OBJECTIVE_ORPO
             ? 1
             : training.dpo().sft_weight();
}

}  // namespace lockstep
