// The commands that run a coordinator or an agent.
#include <functional>

#include "base/allowed_paths.h"
#include "base/buckets.h"
#include "base/file.h"
#include "base/machine.h"
#include "base/signals.h"
#include "base/storage_area.h"
#include "base/structured_logging.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/local_devices.h"
#include "cli/monitoring.h"
#include "server/access/policy_file.h"
#include "server/agent/agent.h"
#include "server/agent/power_limit.h"
#include "server/coordinator/server.h"
#include "server/monitor/service_notifier.h"
#include "store/blob_store.h"

namespace lockstep::cli {
namespace {

constexpr std::chrono::seconds kTimeToExit(30);

// Null for no limit.
absl::StatusOr<std::unique_ptr<PowerLimit>> LimitPower(const GpuInventory& gpus,
                                                       int watts) {
  if (watts == 0) return nullptr;
  auto limit = gpus.usable.empty()
                   ? FailedPrecondition("There is no GPU. {}", gpus.problem)
                   : PowerLimit::Set(gpus.usable, watts);
  RETURN_IF_ERROR(WithContext("--gpu-power-limit-watts", limit.status()));
  return limit;
}

LocalUsers TrustedUsers(const std::vector<std::string>& groups) {
  LocalUsers users(groups);
  // Not an error, since the directory that has it may be out of reach for now.
  for (const std::string& name : users.UnknownGroups())
    LogWarning(
        "--allow-group {} is not a group. Create it, or correct the name.",
        OneLine(name));
  return users;
}

// Nothing is written there before the first upload.
absl::StatusOr<std::string> StorageOf(const CoordinatorArguments& arguments) {
  const std::string& given =
      arguments.storage.empty() ? arguments.state_dir : arguments.storage;
  // A bucket is not asked, since it may be down just now.
  std::string storage =
      IsBucketPath(given) ? CleanBucketPath(given) : RealPath(given);
  if (storage.find(kStorageAreasName) != std::string::npos)
    return InvalidArgument(
        "--storage {0} is within a {1}. Name the folder above that.", storage,
        kStorageAreasName);
  RETURN_IF_ERROR(WithContext("--storage", BlobStore::Open(storage).status()));
  return storage;
}

absl::StatusOr<CoordinatorServer::Options> OptionsOf(
    const CoordinatorArguments& arguments, const MonitorArguments& monitor) {
  CoordinatorServer::Options options{
      .state_dir = arguments.state_dir,
      .policy = {
          .lease = Seconds(arguments.lease_seconds),
          .hang = Seconds(arguments.hang_seconds),
          .allowed_paths = AllowedPaths(arguments.allowed_paths).folders()}};
  ASSIGN_OR_RETURN(options.policy.prices, PricesOf(monitor));
  if (arguments.move_stragglers_seconds > 0)
    options.policy.move_stragglers_after =
        Seconds(arguments.move_stragglers_seconds);
  if (arguments.state_dir.empty())
    return InvalidArgument("--state-dir is empty. Name a folder.");
  ASSIGN_OR_RETURN(options.listen, HostPort::Parse(arguments.listen));
  for (const std::string& folder : arguments.allowed_paths) {
    // A prefix needs no creating, and its store may be down just now.
    if (!IsBucketPath(folder) && !IsFolder(folder))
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
  ASSIGN_OR_RETURN(options.policy.storage, StorageOf(arguments));
  if (exposed && arguments.allowed_paths.empty()) {
    if (arguments.storage.empty())
      return InvalidArgument(
          "--listen {} is not loopback, so say which folders jobs may use, "
          "with "
          "--allow-path DIR. `--allow-path /` allows all, and --storage alone "
          "only what is uploaded.",
          arguments.listen);
    // That allows each user their own area, and nothing else.
    options.policy.allowed_paths = {
        JoinPath(options.policy.storage, kStorageAreasName)};
  }
  options.mlflow =
      FindMlflow([](std::string_view text) { LogWarning("{}", text); });
  options.local_users = TrustedUsers(arguments.allowed_groups);
  if (!arguments.policy_file.empty()) {
    PolicyFile& file = options.policy_file.emplace(
        arguments.policy_file, AllowedPaths(options.policy.allowed_paths),
        arguments.credentials);
    ASSIGN_OR_RETURN(options.policy.users, file.Read());
  }
  if (arguments.credentials.empty()) return options;
  ASSIGN_OR_RETURN(options.credentials,
                   Credentials::Load(arguments.credentials));
  return options;
}

void StartLogging(const std::string& source, const MonitorArguments& monitor) {
  SetLogFormat(monitor.log_format == "json" ? LogFormat::kJson
                                            : LogFormat::kText);
  SetUpLogging(source, LogLevel::kInfo);
}

}  // namespace

absl::Status ServeCoordinator(const CoordinatorArguments& arguments,
                              const MonitorArguments& monitor) {
  BlockStopSignals();
  StartLogging("coordinator", monitor);
  ASSIGN_OR_RETURN(const auto options, OptionsOf(arguments, monitor));
  ASSIGN_OR_RETURN(MonitorOptions watching, MonitorOptionsOf(monitor));
  if (options.credentials) {
    watching.access = options.credentials->tokens;
    watching.http.certificate_pem = options.credentials->certificate_pem;
    watching.http.key_pem = options.credentials->key_pem;
  } else if (!monitor.listen.empty() && !arguments.insecure &&
             !watching.http.listen.IsLoopback()) {
    return InvalidArgument(
        "--metrics-listen {} is not loopback, and anyone who reaches it could "
        "read every job. Add --credentials DIR, or --insecure if you trust the "
        "whole network.",
        monitor.listen);
  }
  watching.local_users = options.local_users;
  RaiseOpenFileLimit();
  const auto server = CoordinatorServer::Start(options);
  RETURN_IF_ERROR(AsFailure(server.status()));
  watching.page = std::bind_front(&CoordinatorServer::ServePage, server->get());
  ASSIGN_OR_RETURN(const auto http,
                   ServeMonitor(std::move(watching), {server->get()}));
  LogInfo("Listening on {}", (*server)->address().ToString());
  const ServiceNotifier notifier(**server);
  const StopSignalListener listener([&](int /*count*/) {
    LogInfo("Stopping. Running jobs go on.");
    ServiceNotifier::Stopping(kTimeToExit);
    (*server)->Stop();
  });
  return (*server)->AwaitEnd();
}

absl::Status ServeAgent(const ClientArguments& client,
                        const AgentArguments& arguments,
                        const MonitorArguments& monitor) {
  ASSIGN_OR_RETURN(MonitorOptions watching, MonitorOptionsOf(monitor));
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
  StartLogging("agent", monitor);
  const std::chrono::seconds grace(arguments.stop_grace_seconds);
  ASSIGN_OR_RETURN(const GpuInventory gpus, GpusFor(arguments.device));
  ASSIGN_OR_RETURN(const auto power_limit,
                   LimitPower(gpus, arguments.gpu_power_limit_watts));
  const auto agent = Agent::Start(
      {.coordinator = coordinator,
       .token_file = client.token_file,
       .local_users = TrustedUsers(arguments.allowed_groups),
       .name = arguments.name.empty() ? HostName() : arguments.name,
       .advertise_address = address,
       .cpu_slots =
           arguments.cpu_slots > 0 ? arguments.cpu_slots : UsableCores(),
       .gpus = gpus,
       .check_gpus =
           [&gpus] {
             return gpus.usable.empty() ? absl::OkStatus()
                                        : CheckCudaStarts(gpus.usable.front());
           },
       .stop_grace = grace,
       .logs_output = true});
  ASSIGN_OR_RETURN(const auto http,
                   ServeMonitor(std::move(watching), {agent.get()}));
  // Not once it has joined, or a coordinator that is away would fail the unit.
  const ServiceNotifier notifier(*agent);
  const StopSignalListener listener([&](int count) {
    LogInfo("Stopping {}.",
            count == 1 ? "once the workers have saved" : "at once");
    ServiceNotifier::Stopping(grace + kTimeToExit);
    agent->Leave(/*at_once=*/count > 1);
  });
  return agent->AwaitEnd();
}

}  // namespace lockstep::cli
