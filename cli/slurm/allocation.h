// The nodes of a Slurm step as a cluster that lasts for one job. The first task
// runs the coordinator, and every task an agent.
#pragma once

#include <string>
#include <thread>

#include "cli/client.h"
#include "cli/slurm/slurm_step.h"
#include "server/agent/agent.h"

namespace lockstep::cli {

// What the first task does for the others.
class Allocation {
 public:
  Allocation(SlurmStep step, const Endpoint& coordinator);
  // Releases the other tasks.
  ~Allocation();

  // Returns this node's address on the network that they use.
  absl::StatusOr<std::string> AwaitOtherNodes() const;

  // Gives a job that names no number of workers every GPU, or else one worker a
  // node. From then on, a job that waits for a node that is gone is cancelled.
  // Errors: INVALID_ARGUMENT, at the key's line, if there are too few GPUs.
  absl::Status FitWorkers(JobFile& file);

  // Errors: ABORTED if the job was cancelled for want of a node.
  absl::Status StopWatching();

 private:
  void CancelIfStranded(const std::stop_token& stop);

  const SlurmStep step_;
  const Client client_;
  absl::Status stranded_;  // The watcher's, until it is joined.
  std::jthread watcher_;
};

int CpuSlotsOnEachNode(const SlurmStep& step, const JobFile& file);

// For the other tasks. It also ends at a stop signal, or if the first task is
// gone, once the workers have saved.
absl::Status ServeUntilReleased(const SlurmStep& step, Agent& agent,
                                const Endpoint& coordinator);

}  // namespace lockstep::cli
