#pragma once

#include <functional>
#include <optional>
#include <string>

#include "base/status.h"

namespace lockstep::cli {

// The `srun` that started this process, with one task a node.
struct SlurmStep {
  // Nothing outside a step, as in a batch script's own shell.
  // Errors: INVALID_ARGUMENT for several tasks on a node.
  static absl::StatusOr<std::optional<SlurmStep>> FromEnvironment();

  bool is_first() const { return task == 0; }

  std::string id;  // It differs after each requeue.
  std::string node_name;
  int nodes = 1;
  int task = 0;
};

// Polls `is_done` for as long as Slurm may take to start a step's other tasks.
// Errors: its own, CANCELLED at a stop signal, and DEADLINE_EXCEEDED with
// `advice`.
absl::Status AwaitOtherTasks(
    const std::function<absl::StatusOr<bool>()>& is_done,
    const std::string& advice);

}  // namespace lockstep::cli
