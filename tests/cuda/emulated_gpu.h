#pragma once

#include "kernels/cuda/cuda_device.h"
#include "tests/harness/harness.h"
#include "tests/support/device_tensors.h"
#include "tests/support/scoped_variable.h"
#include "tests/support/status_matchers.h"

namespace lockstep {

// The production device, on a harness that has started afresh.
inline std::unique_ptr<cuda::CudaDevice> EmulatedGpu(uint64_t seed = 1,
                                                     int ordinal = 0) {
  harness::Reset();
  harness::SetSeed(seed);
  return ValueOf(cuda::CudaDevice::Open(ordinal));
}

// The same on a machine of this description: see harness.h.
inline std::unique_ptr<cuda::CudaDevice> EmulatedGpuOf(
    const std::string& machine, uint64_t seed = 1) {
  const ScopedVariable described("LOCKSTEP_HARNESS_MACHINE", machine);
  return EmulatedGpu(seed);
}

// An H100 that uses a Hopper attention engine.
inline std::unique_ptr<cuda::CudaDevice> EmulatedHopper(
    uint64_t seed = 1, const std::string& machine = "",
    const cuda::AttentionCandidate& engine = cuda::HopperAttention()) {
  auto gpu = EmulatedGpuOf(machine, seed);
  gpu->UseAttention(ValueOf(engine.create(*gpu, {})));
  return gpu;
}

}  // namespace lockstep
