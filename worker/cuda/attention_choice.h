#pragma once

#include <vector>

#include "kernels/cuda/cuda_device.h"
#include "worker/backend.h"

namespace lockstep {

// Output folders store it, before the engine in use. If a job has several kinds
// of attention, it starts each one's key.
inline constexpr const char* kAttentionKey = "attention";

// Gives the device an engine for each kind of attention: the one that
// tuning.attention names, or else the one that the job chose before, or else
// the fastest. A candidate is used only once it has agreed with the built-in
// engine on this GPU. One that faults or hangs ends the attempt, and later
// attempts do without it. Heads that are too wide for the candidates get the
// built-in engine if it passes its self-test, and otherwise the plain one.
absl::Status ChooseAttention(
    const v1::ResolvedJob& job, cuda::CudaDevice& device,
    const std::vector<cuda::AttentionCandidate>& candidates,
    Preparation& preparation);

}  // namespace lockstep
