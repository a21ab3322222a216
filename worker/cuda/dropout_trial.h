#pragma once

#include "kernels/cuda/cuda_device.h"
#include "worker/backend.h"

namespace lockstep {

// Has the device run a job's dropout on Tensor Cores, if those kernels pass
// their self-test. Otherwise it keeps the plain ones.
absl::Status TryDropoutOnTensorCores(const v1::ResolvedJob& job,
                                     cuda::CudaDevice& device,
                                     Preparation& preparation);

}  // namespace lockstep
