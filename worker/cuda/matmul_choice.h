#pragma once

#include "kernels/cuda/cuda_device.h"
#include "worker/backend.h"

namespace lockstep {

// Has the device use the cuBLASLt algorithms that `preparation` holds. Rank 0
// first times the offers for each of the job's matmuls that has none yet. Under
// `measure_matmuls: false`, every matmul takes its first offer, and under
// `fusion: auto` its epilogue runs apart.
absl::Status ChooseMatMuls(const v1::ResolvedJob& job, cuda::CudaDevice& device,
                           Preparation& preparation);

}  // namespace lockstep
