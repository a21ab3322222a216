// The delta rule on mma.sync. Run() in cuda_ops.h is the plain recurrence.
#pragma once

#include "kernels/cuda/cuda_ops.h"

namespace lockstep::cuda {

// Each needs BF16, several tokens a sequence, keys of at most 128, and heads
// that are whole, aligned vectors. Other ops go to the plain recurrence.
cudaError_t RunInChunks(const DeltaRuleForward& op, const Queue& queue);
cudaError_t RunInChunks(const DeltaRuleBackward& op, const Queue& queue);

}  // namespace lockstep::cuda
