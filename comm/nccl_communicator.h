#pragma once

#include <memory>
#include <string>

#include "comm/communicator.h"
#include "kernels/cuda/cuda_device.h"

namespace lockstep {

// Sets the NCCL_* variables that the user has not, in the environment or in an
// nccl.conf. NCCL takes these settings in no other way, so call it before any
// thread that reads the environment starts.
void ConfigureNccl(const GangOptions& options);

// It returns once all ranks have connected. A thread then watches for a lost
// peer, the timeout and `abandoned`; at any of them it aborts the collectives
// and fails the device. Ownership: borrows the device, and must outlive any
// graph that its collectives were captured in.
absl::StatusOr<std::unique_ptr<Communicator>> ConnectNccl(
    cuda::CudaDevice& device, const GangOptions& options,
    Rendezvous& rendezvous);

}  // namespace lockstep
