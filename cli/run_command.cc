// `lockstep run`: a coordinator and an agent in one process, for one job.
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <future>

#include "base/logging.h"
#include "base/machine.h"
#include "base/signals.h"
#include "cli/commands.h"
#include "cli/local_devices.h"
#include "cli/monitoring.h"
#include "cli/progress.h"
#include "cli/slurm/allocation.h"
#include "cli/slurm/step_credentials.h"
#include "cli/terminal.h"
#include "config/resolve.h"
#include "proto/policy_job.h"
#include "server/coordinator/server.h"

namespace lockstep::cli {
namespace {

struct RunSettings {
  JobFile file;
  MonitorOptions watching;
  CoordinatorServer::Options coordinator;
  Agent::Options agent;
  bool json = false;
  // Slurm warns once more as its time runs out, when a save matters most.
  bool second_signal_aborts = true;
};

// A crash's own words, such as the loader's, are only in its output.
void ShowOutputOfCrash(const Client& client, const v1::Job& job) {
  client
      .ReadLogs(job.id(), /*after_cursor=*/0, /*follow=*/false,
                [&](const v1::LogLine& line) {
                  if (line.attempt() == job.attempt() &&
                      line.text().find(" [worker] ") == std::string::npos)
                    PrintRemark(
                        fmt::format("[rank {}] {}", line.rank(), line.text()));
                })
      .IgnoreError();
}

// Submits the job, and follows it to its end.
absl::Status TrainOn(CoordinatorServer& server, Agent& agent,
                     const Endpoint& endpoint, const RunSettings& settings) {
  MonitorOptions watching = settings.watching;
  // The page shows the job's paths and settings, and asks for no token.
  if (!watching.http.listen.host.empty() && watching.http.listen.IsLoopback())
    watching.page = std::bind_front(&CoordinatorServer::ServePage, &server);
  ASSIGN_OR_RETURN(const auto http,
                   ServeMonitor(std::move(watching), {&server, &agent}));
  if (http) PrintRemark("Serving metrics on " + http->url());
  const Client client(endpoint);

  std::promise<std::string> created;
  const std::shared_future<std::string> id = created.get_future();
  const StopSignalListener listener([&](int count) {
    if (id.wait_for(std::chrono::milliseconds(100)) !=
        std::future_status::ready)
      _exit(1);
    if (count > 1) {
      if (settings.second_signal_aborts) agent.Leave(/*at_once=*/true);
      return;
    }
    PrintRemark(
        fmt::format("Stopping after this step, with a checkpoint.{}",
                    settings.second_signal_aborts
                        ? " Interrupt again to stop at once without one."
                        : ""));
    client.CancelJob(id.get()).IgnoreError();
  });
  RETURN_IF_ERROR(agent.AwaitAttached());
  ASSIGN_OR_RETURN(const v1::Job submitted, client.CreateJob(settings.file));
  created.set_value(submitted.id());
  if (TakesRollouts(submitted.spec())) {
    PrintRemark(fmt::format(
        "Send its steps with `lockstep step {} ROLLOUTS.jsonl --step N "
        "--coordinator {}`.",
        submitted.id(), endpoint.address));
  }

  ASSIGN_OR_RETURN(
      const v1::Job ended,
      FollowJob(client, submitted.id(), /*after_cursor=*/0, settings.json));
  if (const absl::Status sent = server.FlushTracking(); !sent.ok())
    PrintRemark(
        "MLflow lacks some of this job, and catches up if it is run again. " +
        MessageOf(sent));
  if (ended.state() == v1::Job::FAILED) ShowOutputOfCrash(client, ended);
  if (ended.state() != v1::Job::CANCELLED) return StatusOfEnded(ended);
  return absl::CancelledError(ended.message() +
                              " Run the same command again to go on.");
}

absl::Status RunOnThisMachine(RunSettings settings) {
  ASSIGN_OR_RETURN(settings.agent.gpus, ChooseGpus(settings.file));
  settings.coordinator.listen = {.host = "127.0.0.1"};
  ASSIGN_OR_RETURN(const auto server,
                   CoordinatorServer::Start(settings.coordinator));
  const Endpoint endpoint{.address = server->address().ToString()};
  settings.agent.coordinator = endpoint;
  settings.agent.advertise_address = "127.0.0.1";
  const v1::JobSpec& spec = settings.file.spec();
  // The degree is the default for the workers.
  settings.agent.cpu_slots = std::clamp(
      std::max(spec.resources().workers(), spec.tuning().context_parallel()), 1,
      kMaxWorkers);
  const auto agent = Agent::Start(settings.agent);
  return TrainOn(*server, *agent, endpoint, settings);
}

absl::Status RunAsFirstTask(const SlurmStep& step, RunSettings settings) {
  ASSIGN_OR_RETURN(const auto credentials, StepCredentials::Create(step));
  settings.coordinator.listen = {.host = "0.0.0.0"};
  ASSIGN_OR_RETURN(settings.coordinator.credentials, credentials->ForServer());
  RaiseOpenFileLimit();
  ASSIGN_OR_RETURN(const auto server,
                   CoordinatorServer::Start(settings.coordinator));
  RETURN_IF_ERROR(credentials->Publish(server->address().port, settings.file));
  ASSIGN_OR_RETURN(const Endpoint endpoint, credentials->ForClient());
  Allocation allocation(step, endpoint);
  ASSIGN_OR_RETURN(settings.agent.advertise_address,
                   allocation.AwaitOtherNodes());
  ASSIGN_OR_RETURN(settings.agent.coordinator, credentials->ForAgent());
  const auto agent = Agent::Start(settings.agent);
  RETURN_IF_ERROR(agent->AwaitAttached());
  RETURN_IF_ERROR(allocation.FitWorkers(settings.file));
  PrintRemark("To reach this job from another shell: export " +
              credentials->ClientVariables());
  absl::Status status = TrainOn(*server, *agent, endpoint, settings);
  RETURN_IF_ERROR(allocation.StopWatching());
  return status;
}

absl::Status RunAsOtherTask(const SlurmStep& step, RunSettings settings) {
  ASSIGN_OR_RETURN(const auto credentials,
                   StepCredentials::Await(step, settings.file));
  ASSIGN_OR_RETURN(const Endpoint endpoint, credentials->ForClient());
  ASSIGN_OR_RETURN(settings.agent.coordinator, credentials->ForAgent());
  ASSIGN_OR_RETURN(const HostPort first, HostPort::Parse(endpoint.address));
  ASSIGN_OR_RETURN(settings.agent.advertise_address,
                   first.LocalAddressToward());
  const auto agent = Agent::Start(settings.agent);
  ASSIGN_OR_RETURN(const auto http,
                   ServeMonitor(settings.watching, {agent.get()}));
  return ServeUntilReleased(step, *agent, endpoint);
}

}  // namespace

absl::Status Run(const JobArguments& job, const MonitorArguments& monitor,
                 bool json) {
  // The user or Slurm ends a slow stop, so it has no deadline to speak of.
  RunSettings settings{
      .coordinator = {.policy = {.checks_first_records = false}},
      .agent = {.name = HostName(), .stop_grace = std::chrono::hours(24)},
      .json = json};
  ASSIGN_OR_RETURN(settings.watching, MonitorOptionsOf(monitor));
  ASSIGN_OR_RETURN(settings.coordinator.policy.prices, PricesOf(monitor));
  ASSIGN_OR_RETURN(settings.file, JobFile::Read(job.file, job.overrides));
  ASSIGN_OR_RETURN(const std::optional<SlurmStep> step,
                   SlurmStep::FromEnvironment());
  BlockStopSignals();
  SetUpLogging("run", LogLevel::kError);
  if (!step || step->is_first())
    settings.coordinator.mlflow = FindMlflow(PrintRemark);
  settings.second_signal_aborts = !step || isatty(STDIN_FILENO) == 1;
  if (!step || step->nodes == 1) return RunOnThisMachine(std::move(settings));

  ASSIGN_OR_RETURN(settings.agent.gpus, GpusFor(settings.file));
  settings.agent.name = step->node_name;
  settings.agent.cpu_slots = CpuSlotsOnEachNode(*step, settings.file);
  return step->is_first() ? RunAsFirstTask(*step, std::move(settings))
                          : RunAsOtherTask(*step, std::move(settings));
}

}  // namespace lockstep::cli
