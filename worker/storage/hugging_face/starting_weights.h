#pragma once

#include <string>

#include "worker/storage/hugging_face/hf_weights.h"

namespace lockstep {

struct StartingWeights {
  // `model_dir` is where the job's model lies on this machine, or "".
  static absl::StatusOr<StartingWeights> Open(const v1::ResolvedJob& job,
                                              const std::string& model_dir);

  HfWeights model;      // Random weights have the checksum "".
  HfWeights adapter;    // Empty unless the job names one.
  ParameterSource all;  // Those two, and all that the job adds.
};

}  // namespace lockstep
