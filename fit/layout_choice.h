// Choosing the micro-batch size, sharding, recomputation, tiles and offloading,
// by memory and by the model of a step.
#pragma once

#include "fit/hardware.h"
#include "fit/step_model.h"
#include "fit/step_ops.h"

namespace lockstep {

// What one worker may take of its device, its runtime included.
double AvailableBytes(const Hardware& hardware, int workers);

// What it takes beside the buffers that its memory plan lists.
double RuntimeBytes(const ModelDescription& model, const Workload& work,
                    const Hardware& hardware);

// What a worker on a GPU takes of its node's memory in any case, and may take
// for offloaded activations.
inline constexpr double kCudaProcessBytes = 2 * 0x1p30;
double OffloadRoom(const Hardware& hardware, int workers);

// A worker's, from the hardware's nominal speeds or those that were measured.
double AssumedFlops(const Hardware& hardware, const Workload& work);
StepSpeeds AssumedSpeeds(const StepOps& ops, const Workload& work,
                         const Hardware& hardware);

double EstimatedSeconds(const ModelDescription& model, const v1::JobSpec& spec,
                        const Hardware& hardware);

// Whether a search may turn on tiles and offloading, or keeps to the job's.
enum class Savings : uint8_t { kAsGiven, kAny };

// Settles what `spec` leaves open, with the fastest layout that fits. If none
// does, it returns false and leaves the smallest.
bool ChooseLayout(const ModelDescription& model, v1::JobSpec& spec,
                  const Hardware& hardware, Savings savings);

}  // namespace lockstep
