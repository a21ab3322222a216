#include "server/agent/agent.h"

#include <filesystem>

#include "base/logging.h"
#include "base/machine.h"
#include "base/secrets.h"
#include "base/stopwatch.h"
#include "lockstep/internal/cluster_service.grpc.pb.h"
#include "proto/rpc.h"
#include "server/agent/telemetry_sampler.h"
#include "server/agent/worker_set.h"
#include "server/monitor/node_metrics.h"

namespace lockstep {
namespace {

using internal::AgentCommand;
using internal::AgentMessage;
using std::chrono_literals::operator""ms;

constexpr int kBeatsInLease = 10;
// An agent that was just killed may still seem to hold its name.
constexpr double kSecondsToInsistOnName = 6;

absl::StatusOr<std::shared_ptr<grpc::Channel>> ChannelToCoordinator(
    const Agent::Options& options) {
  Endpoint endpoint = options.coordinator;
  // A pipe can be read only once.
  if (std::error_code error;
      std::filesystem::is_regular_file(options.token_file, error)) {
    if (const auto tokens = ReadTokens(options.token_file); tokens.ok())
      endpoint.token = tokens->front();
  }
  ASSIGN_OR_RETURN(const HostPort address, HostPort::Parse(endpoint.address));
  if (endpoint.secure() || !address.IsLoopback()) return OpenChannel(endpoint);
  ASSIGN_OR_RETURN(UniqueFd connection, options.local_users.ConnectTo(address));
  return OpenChannel(std::move(connection));
}

class GrpcAgent final : public Agent {
 public:
  explicit GrpcAgent(Options options)
      : options_(std::move(options)),
        sampler_(options_.gpus.usable),
        workers_(options_, mutex_, changed_),
        connector_([this] { Connect(); }),
        pacer_([this] { Pace(); }) {}

  ~GrpcAgent() override {
    Leave(/*at_once=*/true);
    Lock lock(mutex_);
    changed_.wait(lock, [&] { return workers_.idle(); });
    // The last exits get a moment to arrive; a stalled coordinator is cut.
    changed_.wait_for(lock, 2000ms, [&] {
      return context_ == nullptr ||
             (workers_.all_acknowledged() && said_leaving_);
    });
    closing_ = true;
    if (context_ != nullptr) context_->TryCancel();
    changed_.notify_all();
  }

  absl::Status AwaitAttached() override {
    Lock lock(mutex_);
    changed_.wait(lock, [&] { return welcomes_ > 0 || !refusal_.ok(); });
    return refusal_;
  }

  void Leave(bool at_once) override {
    const Lock lock(mutex_);
    workers_.Leave(at_once);
    beat_due_ = true;
    changed_.notify_all();
  }

  absl::Status AwaitEnd() override {
    Lock lock(mutex_);
    changed_.wait(lock, [&] {
      return (workers_.leaving() || !refusal_.ok()) && workers_.idle();
    });
    return refusal_;
  }

  // All that it does is done under the lock.
  absl::Status CheckLive(std::chrono::duration<double> /*patience*/) override {
    const Lock lock(mutex_);
    return absl::OkStatus();
  }

  absl::Status CheckReady() override {
    const Lock lock(mutex_);
    if (workers_.leaving())
      return absl::UnavailableError("The agent is shutting down.");
    if (welcomed_) return absl::OkStatus();
    RETURN_IF_ERROR(gpus_status_);
    return absl::UnavailableError(
        "The agent has no connection to its coordinator.");
  }

  void Collect(MetricSet& metrics) override {
    const Labels node = {{"node", options_.name}};
    const internal::Telemetry telemetry = sampler_.Latest();
    AddNodeMetrics(telemetry, node, metrics);
    metrics.Add("agent_reading_age_seconds",
                "Time since the hardware was read. It grows if NVML hangs.",
                node, sampler_.seconds() - telemetry.seconds());
    const Lock lock(mutex_);
    metrics.Add("agent_connected", "1 while the agent has its coordinator.",
                node, welcomed_ ? 1 : 0);
    metrics.Add("agent_workers", "Workers that run on the node.", node,
                workers_.Heartbeat().heartbeat().workers_size());
  }

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Stream = grpc::ClientReaderWriter<AgentMessage, AgentCommand>;

  // Workers die with this thread, so it stays to the end.
  void Connect() {
    Lock lock(mutex_);
    AwaitGpus(lock);
    const Stopwatch since_start;
    for (std::optional<grpc::StatusCode> warned_of; !closing_ && refusal_.ok();
         changed_.wait_for(lock, 500ms, [&] { return closing_; })) {
      const int64_t welcomes_before = welcomes_;
      const grpc::Status status = Serve(lock);
      if (IsFinal(status.error_code(), since_start.Seconds())) {
        refusal_ = FailedPrecondition("{}", status.error_message());
        changed_.notify_all();
      } else if (!closing_ && (std::exchange(warned_of, status.error_code()) !=
                                   status.error_code() ||
                               welcomes_ > welcomes_before)) {
        LogWarning("No connection to the coordinator at {} ({}); trying again.",
                   options_.coordinator.address, status.error_message());
      }
    }
    changed_.wait(lock, [&] { return closing_; });
  }

  // A node that joined without its GPUs would be given `device: auto` jobs for
  // its CPU, and one that offered them too soon would fail every job.
  void AwaitGpus(Lock& lock) {
    const auto stopping = [&] { return closing_ || workers_.leaving(); };
    do {
      lock.unlock();
      const absl::Status status = options_.check_gpus();
      lock.lock();
      if (absl::IsUnavailable(status) && status != gpus_status_)
        LogWarning("Waiting to join the coordinator. {}", MessageOf(status));
      gpus_status_ = status;
    } while (absl::IsUnavailable(gpus_status_) &&
             !changed_.wait_for(lock, 1000ms, stopping));
    if (stopping()) return;
    refusal_ = gpus_status_;
    changed_.notify_all();
  }

  // Once it has served, an agent outlasts mistakes in the coordinator's set-up.
  bool IsFinal(grpc::StatusCode code, double seconds_since_start) const {
    if (code == grpc::INVALID_ARGUMENT || code == grpc::FAILED_PRECONDITION)
      return true;
    return welcomes_ == 0 &&
           (code == grpc::UNAUTHENTICATED || code == grpc::PERMISSION_DENIED ||
            (code == grpc::ALREADY_EXISTS &&
             seconds_since_start > kSecondsToInsistOnName));
  }

  // One connection, from start to end. The lock is dropped while it waits.
  grpc::Status Serve(Lock& lock) {
    lock.unlock();
    // A new channel, since the last one's socket may be stuck in a partition.
    const auto channel = ChannelToCoordinator(options_);
    lock.lock();
    if (!channel.ok() || closing_) return ToGrpc(channel.status());
    grpc::ClientContext context;
    context_ = &context;
    silent_beats_ = 0;
    lock.unlock();
    const auto stub = internal::ClusterService::NewStub(*channel);
    const std::unique_ptr<Stream> stream = stub->Attach(&context);
    bool open = true;
    std::jthread sender([&] { Send(*stream, open); });
    for (AgentCommand command; stream->Read(&command);) {
      const Lock obeying(mutex_);
      Obey(command);
    }
    lock.lock();
    open = welcomed_ = false;
    changed_.notify_all();
    lock.unlock();
    sender.join();
    grpc::Status status = stream->Finish();
    lock.lock();
    context_ = nullptr;
    changed_.notify_all();
    return status;
  }

  // No write is made under the lock, so no worker waits for the network.
  void Send(Stream& stream, const bool& open) {
    Lock lock(mutex_);
    for (AgentMessage message = Hello();;) {
      const bool leaving =
          message.hello().leaving() || message.heartbeat().leaving();
      lock.unlock();
      if (!stream.Write(message)) return;
      lock.lock();
      if (leaving && !std::exchange(said_leaving_, true)) changed_.notify_all();
      changed_.wait(
          lock, [&] { return !open || beat_due_ || workers_.HasMessage(); });
      if (!open) return;
      message = std::exchange(beat_due_, false) ? Heartbeat()
                                                : *workers_.TakeMessage();
    }
  }

  // Silence is counted in beats, so that our own stall is not taken for it.
  void Pace() {
    Lock lock(mutex_);
    while (!changed_.wait_for(lock, lease_ / kBeatsInLease,
                              [&] { return closing_; })) {
      beat_due_ = true;
      changed_.notify_all();
      if (++silent_beats_ > kBeatsInLease && context_ != nullptr)
        context_->TryCancel();
    }
  }

  // The rest are called with the lock held.

  AgentMessage Hello() {
    AgentMessage message;
    AgentMessage::Hello& hello = *message.mutable_hello();
    hello.set_version(LOCKSTEP_VERSION);
    hello.set_protocol(internal::PROTOCOL_CURRENT);
    hello.set_incarnation(incarnation_);
    v1::Node& node = *hello.mutable_node();
    node.set_name(options_.name);
    node.set_address(options_.advertise_address);
    node.set_cpu_slots(options_.cpu_slots);
    node.set_memory_bytes(PhysicalMemoryBytes());
    node.mutable_gpus()->Add(options_.gpus.usable.begin(),
                             options_.gpus.usable.end());
    node.set_gpu_problem(options_.gpus.problem);
    workers_.Introduce(hello);
    return message;
  }

  AgentMessage Heartbeat() {
    AgentMessage message = workers_.Heartbeat();
    if (workers_.idle()) return message;
    internal::Telemetry reading = sampler_.Latest();
    if (std::exchange(telemetry_sent_, reading.seconds()) != reading.seconds())
      *message.mutable_heartbeat()->mutable_telemetry() = std::move(reading);
    return message;
  }

  void Obey(const AgentCommand& command) {
    silent_beats_ = 0;
    if (command.has_welcome()) {
      LogInfo("Joined the coordinator at {} as {}, with {} slots and {} GPUs.",
              options_.coordinator.address, options_.name, options_.cpu_slots,
              options_.gpus.usable.size());
      lease_ = std::chrono::duration<double>(command.welcome().lease_seconds());
      ++welcomes_;
      welcomed_ = true;
    }
    workers_.Obey(command);
    changed_.notify_all();
  }

  const Options options_;
  const std::string incarnation_ = RandomHex(8);
  std::mutex mutex_;
  std::condition_variable changed_;
  grpc::ClientContext* context_ = nullptr;  // While connecting or connected.
  std::chrono::duration<double> lease_{5};
  int silent_beats_ = 0;
  bool beat_due_ = false;
  bool said_leaving_ = false;
  int64_t welcomes_ = 0;
  bool welcomed_ = false;  // On this connection.
  absl::Status gpus_status_;
  absl::Status refusal_;
  bool closing_ = false;
  TelemetrySampler sampler_;
  double telemetry_sent_ = 0;  // The last one's `seconds`.
  WorkerSet workers_;
  std::jthread connector_;
  std::jthread pacer_;
};

}  // namespace

std::unique_ptr<Agent> Agent::Start(Options options) {
  return std::make_unique<GrpcAgent>(std::move(options));
}

}  // namespace lockstep
