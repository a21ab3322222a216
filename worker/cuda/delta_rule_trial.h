#pragma once

#include <vector>

#include "kernels/cuda/cuda_device.h"
#include "model/layer_spec.h"
#include "worker/backend.h"

namespace lockstep {

// Has the device run these layers' delta rule on Tensor Cores, if those kernels
// pass their self-test. Otherwise it keeps the plain recurrence.
absl::Status TryDeltaRuleOnTensorCores(
    const std::vector<GatedDeltaSpec>& layers, DType compute,
    cuda::CudaDevice& device, Preparation& preparation);

// The same for eval and sample, which have no trial: the self-test runs when
// the device first meets the op. `warn` must not use the device.
void CheckDeltaRuleAtFirstUse(
    cuda::CudaDevice& device,
    const std::function<void(const std::string&)>& warn);

}  // namespace lockstep
