// Faults that a test can switch on in the production code. The build plants two
// in a copy of flash_forward.cu, and the rest between us and NVIDIA's
// libraries.
#pragma once

#include <cstdint>

#include "kernels/cuda/cuda_ops.h"

namespace lockstep::cuda {

enum class Fault : uint8_t {
  kNone,
  kDroppedBarrier,
  kIndexOffByOne,
  kMissingEventWait,
  kWrongLeadingDimension,
  kFrozenScalar,
};

inline Fault planted = Fault::kNone;

// RunFlash, from that copy.
cudaError_t RunPlantedFlash(const AttentionForward& op, const Queue& queue);

}  // namespace lockstep::cuda
