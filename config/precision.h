// What training.precision means for a job's other keys and for its model.
#pragma once

#include "base/status.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

// Under FP8 too, all but the blocks' matmuls is in BF16.
inline bool ComputesInBf16(v1::TrainingSpec::Precision precision) {
  return precision != v1::TrainingSpec::PRECISION_FP16 &&
         precision != v1::TrainingSpec::PRECISION_FP32;
}

// Checks a job that has all its other defaults, and gives it a residual type.
absl::Status ResolvePrecision(v1::ResolvedJob& job);

}  // namespace lockstep
