#pragma once

#include <functional>
#include <string>

#include "kernels/cuda/cuda_device.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

using AttentionFactory =
    std::function<absl::StatusOr<std::unique_ptr<cuda::AttentionEngine>>(
        Device& device)>;

// Gives the device cuDNN's attention or ours, as tuning.attention says, and
// returns the choice as Backend::Prepare does. cuDNN's is used only once it has
// agreed with ours on this GPU; left to itself, only if it is also faster.
absl::StatusOr<std::string> ChooseAttention(
    const v1::ResolvedJob& job, const std::string& kept_choice,
    cuda::CudaDevice& device, const AttentionFactory& create_cudnn);

}  // namespace lockstep
