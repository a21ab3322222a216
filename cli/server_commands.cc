// The commands that run a coordinator, an agent, or both.
#include <unistd.h>

#include <algorithm>
#include <future>

#include "base/file_lock.h"
#include "base/logging.h"
#include "base/machine.h"
#include "base/signals.h"
#include "cli/commands.h"
#include "cli/progress.h"
#include "cli/terminal.h"
#include "config/resolve.h"
#include "server/agent/agent.h"
#include "server/coordinator/server.h"

namespace lockstep::cli {
namespace {

// A crash's own words, such as the loader's, are only in its output.
void ShowOutputOfCrash(const Client& client, const v1::Job& job) {
  client
      .ReadLogs(job.id(), /*follow=*/false,
                [](const v1::LogLine& line) {
                  if (line.text().find(" [worker] ") == std::string::npos)
                    PrintRemark(
                        fmt::format("[rank {}] {}", line.rank(), line.text()));
                })
      .IgnoreError();
}

}  // namespace

absl::Status Run(const JobArguments& job, bool json) {
  ASSIGN_OR_RETURN(const JobFile file, JobFile::Read(job.file, job.overrides));
  BlockStopSignals();
  SetUpLogging("run", LogLevel::kError);
  ASSIGN_OR_RETURN(const auto server,
                   CoordinatorServer::Start({.host = "127.0.0.1"}));
  // The user is at hand to end a slow stop, so it has no deadline to speak of.
  const auto agent =
      Agent::Start({.coordinator = server->address().ToString(),
                    .name = HostName(),
                    .advertise_address = "127.0.0.1",
                    .cpu_slots = std::clamp(file.spec().resources().workers(),
                                            1, kMaxWorkers),
                    .stop_grace = std::chrono::hours(24)});
  ASSIGN_OR_RETURN(const Client client,
                   Client::Open(server->address().ToString()));

  std::promise<std::string> created;
  const std::shared_future<std::string> id = created.get_future();
  const StopSignalListener listener([&](int count) {
    if (id.wait_for(std::chrono::milliseconds(100)) !=
        std::future_status::ready)
      _exit(1);
    if (count > 1) return agent->Leave(/*at_once=*/true);
    PrintRemark(
        "Stopping after this step, with a checkpoint. Interrupt again to stop "
        "at once without one.");
    client.CancelJob(id.get()).IgnoreError();
  });
  RETURN_IF_ERROR(agent->AwaitAttached());
  ASSIGN_OR_RETURN(const v1::Job submitted, client.CreateJob(file));
  created.set_value(submitted.id());

  ASSIGN_OR_RETURN(const v1::Job ended,
                   FollowJob(client, submitted.id(), json));
  if (ended.state() == v1::Job::FAILED) ShowOutputOfCrash(client, ended);
  if (ended.state() != v1::Job::CANCELLED) return StatusOfEnded(ended);
  return absl::CancelledError(ended.message() +
                              " Run the same command again to go on.");
}

absl::Status ServeCoordinator(const CoordinatorArguments& arguments) {
  ASSIGN_OR_RETURN(const HostPort listen, HostPort::Parse(arguments.listen));
  if (!listen.IsLoopback() && !arguments.insecure) {
    return InvalidArgument(
        "--listen {} is not loopback, and anyone who reaches it could read and "
        "write files as the agents' user. "
        "Add --insecure if you trust the whole network.",
        arguments.listen);
  }
  BlockStopSignals();
  SetUpLogging("coordinator", LogLevel::kInfo);
  const absl::StatusOr<UniqueFd> lock =
      LockFolder(arguments.state_dir, "coordinator");
  RETURN_IF_ERROR(AsFailure(lock.status()));
  ASSIGN_OR_RETURN(const auto server, CoordinatorServer::Start(listen));
  LogInfo("Listening on {}", server->address().ToString());
  WaitForStopSignal();
  LogInfo("Stopping. Running jobs go on.");
  return absl::OkStatus();
}

absl::Status ServeAgent(const std::string& coordinator,
                        const AgentArguments& arguments) {
  ASSIGN_OR_RETURN(const HostPort target, HostPort::Parse(coordinator));
  std::string address = arguments.advertise_address;
  if (address.empty()) {
    ASSIGN_OR_RETURN(address, target.LocalAddressToward());
  }
  BlockStopSignals();
  SetUpLogging("agent", LogLevel::kInfo);
  const auto agent = Agent::Start(
      {.coordinator = coordinator,
       .name = arguments.name.empty() ? HostName() : arguments.name,
       .advertise_address = address,
       .cpu_slots =
           arguments.cpu_slots > 0 ? arguments.cpu_slots : UsableCores(),
       .stop_grace = std::chrono::seconds(arguments.stop_grace_seconds)});
  const StopSignalListener listener([&](int count) {
    LogInfo("Stopping {}.",
            count == 1 ? "once the workers have saved" : "at once");
    agent->Leave(/*at_once=*/count > 1);
  });
  return agent->AwaitEnd();
}

}  // namespace lockstep::cli
