#include "cli/slurm/allocation.h"

#include <algorithm>
#include <vector>

#include "base/arithmetic.h"
#include "base/machine.h"
#include "base/network.h"
#include "base/signals.h"
#include "base/stopwatch.h"
#include "base/units.h"
#include "cli/local_devices.h"
#include "config/resolve.h"
#include "server/cluster/job_fit.h"

namespace lockstep::cli {
namespace {

constexpr std::chrono::milliseconds kNodePollInterval(250);

v1::ListNodesResponse ConnectedNodes(const Client& client) {
  return client.ListNodes(/*show_absent=*/false)
      .value_or(v1::ListNodesResponse());
}

}  // namespace

Allocation::Allocation(SlurmStep step, const Endpoint& coordinator)
    : step_(std::move(step)), client_(coordinator) {}

// A node that is drained knows that its task is over.
Allocation::~Allocation() {
  constexpr double kSecondsToLeave = 10;
  watcher_ = {};
  for (const Stopwatch waited; waited.Seconds() < kSecondsToLeave;
       std::this_thread::sleep_for(kNodePollInterval)) {
    const v1::ListNodesResponse connected = ConnectedNodes(client_);
    bool all_left = true;
    for (const v1::Node& node : connected.nodes()) {
      if (node.name() == step_.node_name) continue;
      all_left = false;
      client_.DrainNode(node.name(), /*undo=*/false).IgnoreError();
    }
    if (all_left) return;
  }
}

absl::StatusOr<std::string> Allocation::AwaitOtherNodes() const {
  v1::ListNodesResponse joined;
  RETURN_IF_ERROR(AwaitOtherTasks(
      [&]() -> absl::StatusOr<bool> {
        ASSIGN_OR_RETURN(joined, client_.ListNodes(/*show_absent=*/false));
        return joined.nodes_size() >= step_.nodes - 1;
      },
      fmt::format("Not all of the step's {} nodes have joined. Start `lockstep "
                  "run` on each with one srun, in a folder that they share, "
                  "and check that they can reach {}.",
                  step_.nodes, HostName())));
  // Our own name may resolve to loopback, as it does on Debian.
  return HostPort{.host = joined.nodes(0).address(), .port = 1}
      .LocalAddressToward();
}

absl::Status Allocation::FitWorkers(JobFile& file) {
  ASSIGN_OR_RETURN(const auto joined, client_.ListNodes(/*show_absent=*/false));
  std::vector<v1::Gpu> gpus;
  for (const v1::Node& node : joined.nodes())
    gpus.insert(gpus.end(), node.gpus().begin(), node.gpus().end());
  const int most = MostOfOneModel(gpus);
  const v1::ResourcesSpec& resources = file.spec().resources();
  if (!resources.has_workers())
    file.SetWorkers(
        std::max(resources.min_workers(), most > 0 ? most : step_.nodes));
  if (const int needed = LeastWorkers(file.spec()); most > 0 && needed > most) {
    return file.Locate(InvalidArgument(
        "resources.{} is {}, but the allocation has {} of one model. Lower it, "
        "or ask Slurm for more.",
        resources.has_min_workers() ? "min_workers" : "workers", needed,
        Plural(most, "GPU")));
  }
  watcher_ = std::jthread(
      [this](const std::stop_token& stop) { CancelIfStranded(stop); });
  return absl::OkStatus();
}

absl::Status Allocation::StopWatching() {
  watcher_ = {};
  return stranded_;
}

// Slurm starts no task again, so the job would idle until its time limit.
void Allocation::CancelIfStranded(const std::stop_token& stop) {
  constexpr double kSecondsToRejoin = 30;
  for (Stopwatch waited; !stop.stop_requested();
       std::this_thread::sleep_for(kNodePollInterval)) {
    const auto listed = client_.ListJobs({});
    const int lost = step_.nodes - ConnectedNodes(client_).nodes_size();
    if (lost <= 0 || !listed.ok() || listed->jobs().empty() ||
        listed->jobs(0).state() != v1::Job::QUEUED) {
      waited.Lap();
    } else if (waited.Seconds() > kSecondsToRejoin) {
      stranded_ = Error(absl::StatusCode::kAborted,
                        "The job has lost {} that it needs. Run it again to go "
                        "on from its last checkpoint.",
                        Plural(lost, "node"));
      client_.CancelJob(listed->jobs(0).id()).IgnoreError();
      return;
    }
  }
}

int CpuSlotsOnEachNode(const SlurmStep& step, const JobFile& file) {
  const v1::ResourcesSpec& resources = file.spec().resources();
  const int workers = std::clamp(
      std::max(resources.workers(), resources.min_workers()), 1, kMaxWorkers);
  return static_cast<int>(CeilDiv(workers, step.nodes));
}

absl::Status ServeUntilReleased(const SlurmStep& step, Agent& agent,
                                const Endpoint& coordinator) {
  const Client client(coordinator);
  const auto is_released = [&](const v1::Node& node) {
    return node.name() == step.node_name && node.state() == v1::Node::DRAINED;
  };
  absl::Status status;
  while (status.ok() && !StopSignalPending()) {
    const auto listed = client.ListNodes(/*show_absent=*/false);
    if (!listed.ok()) {
      status = Error(absl::StatusCode::kUnavailable,
                     "{} cannot reach the first task, at {}. Its own output "
                     "may say why.",
                     step.node_name, coordinator.address);
    } else if (std::ranges::any_of(listed->nodes(), is_released)) {
      break;
    }
    std::this_thread::sleep_for(std::chrono::seconds(1));
  }
  agent.Leave(/*at_once=*/false);
  RETURN_IF_ERROR(agent.AwaitEnd());
  return status;
}

}  // namespace lockstep::cli
