#pragma once

#include "data/dataset.h"
#include "kernels/device.h"
#include "worker/inference/model_source.h"

namespace lockstep {

// Prints how likely `model` finds each side of the pairs. Given a reference
// model, it also prints DPO's loss and rewards. The two are never in memory
// together. Without one, a model of ORPO or SimPO gets that objective's.
absl::Status EvaluatePairs(const internal::EvalTask& task,
                           const ModelSource& model, const Dataset& pairs,
                           Device& device);

}  // namespace lockstep
