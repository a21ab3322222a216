#pragma once

#include "kernels/cuda/cuda_stream.h"

namespace lockstep::cuda {

// Device::Capture, with `number` as DeviceState::capture meanwhile.
std::unique_ptr<Graph> CaptureGraph(DeviceState& state, int number,
                                    CudaStream& main, CudaStream& side,
                                    const std::function<void()>& queue_work);

}  // namespace lockstep::cuda
