// Runs a grid, one block at a time, with a fiber for each thread that waits.
// Each warp runs alone until it must wait for another, so a missing barrier
// leaves it as far ahead of the others as it could ever be.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "tests/harness/fiber.h"
#include "tests/harness/request_log.h"
#include "tests/harness/simt.h"

namespace lockstep::harness {

struct Grid {
  const void* kernel = nullptr;
  std::function<void()> thread_body;
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
  int device = 0;
  int edge_blocks = 0;  // See RunOnlyEdgeBlocks().
};

// A failure is left as the sticky error.
void RunGrid(const Grid& grid);

std::string KernelName(const void* kernel);

// The rest is for the operations that a running thread calls.

struct AsyncCopy {
  void* shared;
  const void* source;  // Null for zeros.
  int group;
};

struct BulkStore {
  float* contents;     // Of its destination.
  const void* shared;  // Null once it has been read.
  std::vector<float> values;
  bool add;
};

struct SimtThread {
  uint3 index;
  int warp = 0;
  int lane = 0;
  Fiber* fiber = nullptr;  // Null before it starts.
  std::vector<AsyncCopy> copies;
  int committed_groups = 0;
  std::vector<BulkStore> bulk_stores;
};

struct RunningKernel {
  const Grid* grid = nullptr;
  SimtThread* thread = nullptr;
  std::byte* shared = nullptr;
  Traffic* traffic = nullptr;  // Null unless counting.
  RequestLog requests;
};

extern RunningKernel running;

// Ends the grid, naming the kernel and the running thread.
[[noreturn]] void FaultKernel(cudaError_t error, std::string&& reason);

// Faults unless `address` is a 16-byte aligned piece of shared memory.
void CheckSharedChunk(const void* address, const char* instruction);

// Sleep returns once another thread has called Wake for this one. A block whose
// threads are all asleep faults, where hardware would hang.
void Sleep();
void Wake(const SimtThread& thread);
// Lets every other warp run as far as it can, first the one woken last.
void YieldWarp();

// Lanes meet only in the same operation, which is told by its address.
struct WarpOperation {
  const char* name;
  // Runs once all have arrived. `operands` is indexed by lane.
  void (*complete)(void* const* operands, uint32_t mask);
};

// Returns once the lanes in `mask` have met and `operation` has completed.
void MeetLanes(const WarpOperation& operation, uint32_t mask, void* operands);

}  // namespace lockstep::harness
