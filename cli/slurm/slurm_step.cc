#include "cli/slurm/slurm_step.h"

#include <thread>

#include "absl/strings/numbers.h"
#include "base/environment.h"
#include "base/signals.h"
#include "base/stopwatch.h"
#include "base/units.h"

namespace lockstep::cli {
namespace {

int64_t SlurmNumber(const char* name) {
  int64_t number = 0;
  return absl::SimpleAtoi(Variable({name}), &number) ? number : 0;
}

}  // namespace

absl::StatusOr<std::optional<SlurmStep>> SlurmStep::FromEnvironment() {
  const int64_t nodes = SlurmNumber("SLURM_STEP_NUM_NODES");
  const int64_t tasks = SlurmNumber("SLURM_STEP_NUM_TASKS");
  if (nodes < 1) return std::nullopt;
  if (nodes > 1 && tasks != nodes) {
    return InvalidArgument(
        "srun started {} on {}, but `lockstep run` starts its node's workers "
        "itself. Give srun --ntasks-per-node=1, and no --ntasks.",
        Plural(tasks, "task"), Plural(nodes, "node"));
  }
  return SlurmStep{.id = fmt::format("{}.{}.{}", SlurmNumber("SLURM_JOB_ID"),
                                     SlurmNumber("SLURM_RESTART_COUNT"),
                                     SlurmNumber("SLURM_STEP_ID")),
                   .node_name = Variable({"SLURMD_NODENAME"}),
                   .nodes = static_cast<int>(nodes),
                   .task = static_cast<int>(SlurmNumber("SLURM_PROCID"))};
}

absl::Status AwaitOtherTasks(
    const std::function<absl::StatusOr<bool>()>& is_done,
    const std::string& advice) {
  constexpr double kSecondsToStart = 300;
  for (const Stopwatch waited; waited.Seconds() < kSecondsToStart;
       std::this_thread::sleep_for(std::chrono::milliseconds(100))) {
    ASSIGN_OR_RETURN(const bool done, is_done());
    if (done) return absl::OkStatus();
    if (StopSignalPending())
      return absl::CancelledError("Stopped before all nodes had joined.");
  }
  return absl::DeadlineExceededError(advice);
}

}  // namespace lockstep::cli
