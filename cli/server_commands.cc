// The commands that run a coordinator, an agent, or both.
#include <unistd.h>

#include <algorithm>
#include <future>

#include "base/allowed_paths.h"
#include "base/file.h"
#include "base/logging.h"
#include "base/machine.h"
#include "base/signals.h"
#include "base/text.h"
#include "base/units.h"
#include "cli/commands.h"
#include "cli/progress.h"
#include "cli/terminal.h"
#include "config/resolve.h"
#include "server/agent/agent.h"
#include "server/coordinator/job_fit.h"
#include "server/coordinator/server.h"

namespace lockstep::cli {
namespace {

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

// The GPUs that `run` offers the job, none if it is to use the CPU. A job that
// does not say how many workers it wants gets all that it can use.
absl::StatusOr<GpuInventory> ChooseGpus(JobFile& file) {
  const v1::ResourcesSpec& resources = file.spec().resources();
  if (resources.device() == v1::ResourcesSpec::DEVICE_CPU)
    return GpuInventory{};
  GpuInventory gpus = FindGpus();
  if (gpus.usable.empty()) {
    if (resources.device() != v1::ResourcesSpec::DEVICE_CUDA) return gpus;
    return file.Locate(InvalidArgument(
        "resources.device is cuda, but no GPU can be used. {}", gpus.problem));
  }
  if (!gpus.problem.empty()) PrintRemark(gpus.problem);
  std::map<std::string, int> counts;
  int most = 0;
  for (const v1::Gpu& gpu : gpus.usable)
    most = std::max(most, ++counts[gpu.model()]);
  const v1::TrainingSpec& training = file.spec().training();
  if (!resources.has_workers()) {
    const int sequences = training.has_global_batch_size()
                              ? training.global_batch_size()
                              : kDefaultGlobalBatchSize;
    file.SetWorkers(
        std::max({1, resources.min_workers(), std::min(most, sequences)}));
  }
  const int needed = LeastWorkers(file.spec());
  if (needed <= most) return gpus;
  return file.Locate(InvalidArgument(
      "resources.{} is {}, but this machine has {} of one model. Lower it, or "
      "set resources.device to cpu.",
      resources.has_min_workers() ? "min_workers" : "workers", needed,
      Plural(most, "GPU")));
}

absl::StatusOr<CoordinatorServer::Options> OptionsOf(
    const CoordinatorArguments& arguments) {
  CoordinatorServer::Options options{
      .state_dir = arguments.state_dir,
      .policy = {
          .lease = Seconds(arguments.lease_seconds),
          .hang = Seconds(arguments.hang_seconds),
          .allowed_paths = AllowedPaths(arguments.allowed_paths).folders()}};
  if (arguments.state_dir.empty())
    return InvalidArgument("--state-dir is empty. Name a folder.");
  ASSIGN_OR_RETURN(options.listen, HostPort::Parse(arguments.listen));
  for (const std::string& folder : arguments.allowed_paths) {
    if (!IsFolder(folder))
      return InvalidArgument(
          "--allow-path {} is not a folder. Create it, or correct the path.",
          folder);
  }
  const bool exposed = !options.listen.IsLoopback() && !arguments.insecure;
  if (exposed && arguments.credentials.empty()) {
    return InvalidArgument(
        "--listen {} is not loopback, and anyone who reaches it could read and "
        "write files as the agents' user. Add --credentials DIR, from "
        "`lockstep "
        "credentials`, or --insecure if you trust the whole network.",
        arguments.listen);
  }
  if (exposed && arguments.allowed_paths.empty()) {
    return InvalidArgument(
        "--listen {} is not loopback, so say which folders jobs may use, with "
        "--allow-path DIR. `--allow-path /` allows all.",
        arguments.listen);
  }
  if (arguments.credentials.empty()) return options;
  ASSIGN_OR_RETURN(options.credentials,
                   Credentials::Load(arguments.credentials));
  if (!arguments.allowed_paths.empty() &&
      AllowedPaths(arguments.allowed_paths).Check(arguments.credentials).ok()) {
    LogWarning(
        "{} is under --allow-path, so a job could read the tokens there. Move "
        "it.",
        arguments.credentials);
  }
  return options;
}

}  // namespace

absl::Status Run(const JobArguments& job, bool json) {
  ASSIGN_OR_RETURN(JobFile file, JobFile::Read(job.file, job.overrides));
  BlockStopSignals();
  SetUpLogging("run", LogLevel::kError);
  ASSIGN_OR_RETURN(GpuInventory gpus, ChooseGpus(file));
  ASSIGN_OR_RETURN(const auto server,
                   CoordinatorServer::Start({.listen = {.host = "127.0.0.1"}}));
  const Endpoint endpoint{.address = server->address().ToString()};
  // The user is at hand to end a slow stop, so it has no deadline to speak of.
  const auto agent =
      Agent::Start({.coordinator = endpoint,
                    .name = HostName(),
                    .advertise_address = "127.0.0.1",
                    .cpu_slots = std::clamp(file.spec().resources().workers(),
                                            1, kMaxWorkers),
                    .gpus = std::move(gpus),
                    .stop_grace = std::chrono::hours(24)});
  const Client client(endpoint);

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
                   FollowJob(client, submitted.id(), /*after_cursor=*/0, json));
  if (ended.state() == v1::Job::FAILED) ShowOutputOfCrash(client, ended);
  if (ended.state() != v1::Job::CANCELLED) return StatusOfEnded(ended);
  return absl::CancelledError(ended.message() +
                              " Run the same command again to go on.");
}

absl::Status ServeCoordinator(const CoordinatorArguments& arguments) {
  BlockStopSignals();
  SetUpLogging("coordinator", LogLevel::kInfo);
  ASSIGN_OR_RETURN(const auto options, OptionsOf(arguments));
  RaiseOpenFileLimit();
  const auto server = CoordinatorServer::Start(options);
  RETURN_IF_ERROR(AsFailure(server.status()));
  LogInfo("Listening on {}", (*server)->address().ToString());
  const StopSignalListener listener([&](int /*count*/) {
    LogInfo("Stopping. Running jobs go on.");
    (*server)->Stop();
  });
  return (*server)->AwaitEnd();
}

absl::Status MakeCredentials(const std::string& folder,
                             const std::vector<std::string>& hosts) {
  RETURN_IF_ERROR(CreateCredentials(folder, hosts));
  PrintRemark(fmt::format(
      "Start the coordinator with --credentials {}. Give each agent and user "
      "a copy of ca.pem and of one token (agent.token, submitter.token or "
      "reader.token), to name with --ca-file and --token-file.",
      folder));
  return absl::OkStatus();
}

absl::Status ServeAgent(const ClientArguments& client,
                        const AgentArguments& arguments) {
  ASSIGN_OR_RETURN(const Endpoint coordinator, client.LoadEndpoint());
  ASSIGN_OR_RETURN(const HostPort target, HostPort::Parse(coordinator.address));
  for (const std::string& text :
       {arguments.name, arguments.advertise_address}) {
    if (RepairUtf8(text) != text)
      return InvalidArgument("\"{}\" is not UTF-8. Respell it.",
                             RepairUtf8(text));
  }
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
       .gpus = FindGpus(),
       .stop_grace = std::chrono::seconds(arguments.stop_grace_seconds)});
  const StopSignalListener listener([&](int count) {
    LogInfo("Stopping {}.",
            count == 1 ? "once the workers have saved" : "at once");
    agent->Leave(/*at_once=*/count > 1);
  });
  return agent->AwaitEnd();
}

}  // namespace lockstep::cli
