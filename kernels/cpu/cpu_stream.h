#pragma once

#include <memory>

#include "kernels/cpu/tile_kernel.h"
#include "kernels/device.h"

namespace lockstep::cpu {

// A stream with a thread of its own, which shares each op with `threads - 1`
// others. Its destructor lets the queued work finish.
std::unique_ptr<Stream> CreateStream(int threads, TileKernel bf16_kernel);

std::unique_ptr<Event> CreateEvent();

}  // namespace lockstep::cpu
