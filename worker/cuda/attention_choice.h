#pragma once

#include <vector>

#include "kernels/cuda/cuda_device.h"
#include "worker/backend.h"

namespace lockstep {

// Output folders store it, before the engine in use.
inline constexpr const char* kAttentionKey = "attention";

// Gives the device an attention engine: the one that tuning.attention names, or
// else the one that the job chose before, or else the fastest. A candidate is
// used only once it has agreed with the built-in engine on this GPU. One that
// faults or hangs ends the attempt, and later attempts do without it.
absl::Status ChooseAttention(
    const v1::ResolvedJob& job, cuda::CudaDevice& device,
    const std::vector<cuda::AttentionCandidate>& candidates,
    Preparation& preparation);

}  // namespace lockstep
