#pragma once

#include <memory>

#include "kernels/device.h"

namespace lockstep {

// The definition of every op: plain loops in FP64 that share no arithmetic with
// any other back end. It takes tensors of any type, FP64 too, and rounds only
// when it stores. Work runs as it is queued, on the caller's thread.
std::unique_ptr<Device> CreateReferenceDevice();

}  // namespace lockstep
