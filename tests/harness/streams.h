// Streams, events, capture and graphs, as the other stand-ins use them.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

#include "tests/harness/work_queue.h"

namespace lockstep::harness {

// Makes the task for one execution. It is called as that execution is queued:
// at once, or at each launch of the graph that captured it.
using Work = std::function<Task()>;

// Work that is done in one go.
Work SimpleWork(std::function<void()> action);

struct StreamFacts {
  int device = 0;
  bool capturing = false;
};

// Refuses stream 0, destroyed streams and invalidated captures.
cudaError_t InspectStream(cudaStream_t handle, StreamFacts& facts);

// Queues or captures `work`.
cudaError_t Submit(cudaStream_t handle, Work work);

// Refuses the current call, which invalidates the capture that `handle` is in.
cudaError_t RefuseInCapture(cudaStream_t handle, const char* reason);

// Refuses a "potentially unsafe" call if the capture modes forbid one now.
cudaError_t CheckUnsafeCall();

// Both block, and count as a host synchronisation.
cudaError_t SynchronizeStream(cudaStream_t handle);
cudaError_t SynchronizeEverything();

void DropStreamsAndGraphs();

}  // namespace lockstep::harness
