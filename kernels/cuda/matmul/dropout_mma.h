// LoRA's dropout on mma.sync. Run() in cuda_ops.h is the plain kernel.
#pragma once

#include "kernels/cuda/cuda_ops.h"

namespace lockstep::cuda {

// Each needs 16-bit operands, a rank that is a multiple of 4, and rows of x and
// A that are whole, aligned vectors. Other ops go to the plain kernel.
cudaError_t RunOnTensorCores(const LoraProjection& op, const Queue& queue);
cudaError_t RunOnTensorCores(const LoraWeightGradient& op, const Queue& queue);
cudaError_t RunOnTensorCores(const LoraInputGradient& op, const Queue& queue);

}  // namespace lockstep::cuda
