#pragma once

#include "kernels/cuda/attention/cudnn_plan.h"
#include "kernels/cuda/attention/engine.h"
#include "kernels/device.h"

namespace lockstep::cuda {

// Runs each op through the planner's plans, which it makes as shapes appear.
// Unless `needs` has packed documents it ignores `positions`, so each sequence
// must be one document. Ownership: borrows the device.
std::unique_ptr<AttentionEngine> CreateCudnnEngine(
    std::unique_ptr<CudnnPlanner> planner, Device& device,
    const AttentionNeeds& needs);

}  // namespace lockstep::cuda
