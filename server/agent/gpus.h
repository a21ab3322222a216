// Which of this machine's GPUs a worker can use, and how it is pinned to them.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "lockstep/internal/worker_task.pb.h"

namespace lockstep {

struct GpuInventory {
  // Only those inside our own CUDA_VISIBLE_DEVICES, in its order.
  std::vector<v1::Gpu> usable;
  // Why there are none, or why some are left out, and what to do about it.
  std::string problem;
};

GpuInventory FindGpus();

// The executable that runs on these GPUs, or on the CPU if there are none.
std::string WorkerExecutable(const internal::GpuAssignment& assignment);

// What that worker's environment must hold beyond our own.
std::map<std::string, std::string> WorkerEnvironment(
    const internal::GpuAssignment& assignment);

}  // namespace lockstep
