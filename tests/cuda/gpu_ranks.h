// Short jobs through the Trainer, with each rank a process on an emulated GPU.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "kernels/cuda/cuda_device.h"
#include "worker/engine/trainer.h"

namespace lockstep {

using Numbers = std::vector<double>;

// Forks a process for each rank, and returns what each returned. One that dies
// gives ABORTED.
std::vector<absl::StatusOr<Numbers>> OnGpuRanks(
    int size, uint64_t seed,
    const std::function<absl::StatusOr<Numbers>(cuda::CudaDevice&, int rank,
                                                Rendezvous&)>& body);

// The same, with the ranks connected.
std::vector<absl::StatusOr<Numbers>> OnNcclRanks(
    int size, uint64_t seed,
    const std::function<absl::StatusOr<Numbers>(Device&, Communicator&)>& body);

// TinyJob for GPUs, with a global batch of 3.
v1::ResolvedJob TinyGpuJob(const std::string& family,
                           const std::string& changes);

inline constexpr int kShortJobSteps = 5;

// Which of a sequence's first tokens have no target. Unless the trainer is told
// how many, its classifier runs on them all the same.
enum class Prompts : uint8_t { kNone, kUntold, kTold };

// Each step's loss and gradient norm, then a loss after each of two
// evaluations. The learning rate changes each step, and the fourth has one
// sequence only. `around_step` must call what it is given.
absl::StatusOr<Numbers> RunShortJob(
    const v1::ResolvedJob& job, Device& device, Communicator& communicator,
    const std::function<void(int step, const std::function<void()>&)>&
        around_step = {},
    Prompts prompts = Prompts::kNone);

// The same over NCCL, and by one worker on the reference device.
std::vector<absl::StatusOr<Numbers>> RunOnGpus(
    const v1::ResolvedJob& job, uint64_t seed = 1,
    Prompts prompts = Prompts::kNone);
Numbers RunOnReference(const std::string& family,
                       Prompts prompts = Prompts::kNone);

// RunOnGpus, expecting each full step to be one graph and one wait.
std::vector<absl::StatusOr<Numbers>> RunOnGpusAsAGraph(
    const v1::ResolvedJob& job, uint64_t seed = 1);

}  // namespace lockstep
