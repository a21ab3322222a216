#include "server/agent/agent.h"

#include <algorithm>
#include <list>

#include "base/logging.h"
#include "base/machine.h"
#include "base/text.h"
#include "lockstep/internal/cluster_service.grpc.pb.h"
#include "proto/rpc.h"
#include "server/agent/worker_process.h"

namespace lockstep {
namespace {

using internal::AgentCommand;
using internal::AgentMessage;
using internal::WorkerId;
using internal::WorkerOutcome;
using std::chrono_literals::operator""s;

// Long enough for the rank at fault to say what went wrong.
constexpr std::chrono::seconds kAbandonGrace = 2s;

bool IsSame(const WorkerId& a, const WorkerId& b) {
  return a.job_id() == b.job_id() && a.attempt() == b.attempt() &&
         a.rank() == b.rank();
}

class GrpcAgent final : public Agent {
 public:
  explicit GrpcAgent(Options options)
      : options_(std::move(options)),
        stub_(internal::ClusterService::NewStub(
            OpenChannel(options_.coordinator))),
        connector_([this] { Connect(); }) {}

  ~GrpcAgent() override {
    Leave(/*at_once=*/true);
    Lock lock(mutex_);
    changed_.wait(lock, [&] { return Idle(); });
    closing_ = true;
    changed_.notify_all();
    // Closing our half lets the last exits arrive; a stalled coordinator is
    // cut.
    if (stream_ != nullptr) stream_->WritesDone();
    changed_.wait_for(lock, 2s, [&] { return stream_ == nullptr; });
    if (context_ != nullptr) context_->TryCancel();
  }

  absl::Status AwaitAttached() override {
    Lock lock(mutex_);
    changed_.wait(lock, [&] { return welcomes_ > 0 || !refusal_.ok(); });
    return refusal_;
  }

  void Leave(bool at_once) override {
    const Lock lock(mutex_);
    if (!std::exchange(leaving_, true)) {
      AgentMessage message;
      message.mutable_leaving();
      Send(message);
    }
    for (const Worker& worker : workers_) {
      if (!worker.exited)
        worker.process->Stop(at_once ? 0s : options_.stop_grace,
                             WorkerOutcome::STOPPED);
    }
    changed_.notify_all();
  }

  absl::Status AwaitEnd() override {
    Lock lock(mutex_);
    changed_.wait(lock, [&] { return (leaving_ || !refusal_.ok()) && Idle(); });
    return refusal_;
  }

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Stream = grpc::ClientReaderWriter<AgentMessage, AgentCommand>;

  struct Worker {
    WorkerId id;
    std::unique_ptr<WorkerProcess> process;
    bool exited = false;
    std::jthread monitor;
  };

  void Connect() {
    Lock lock(mutex_);
    for (bool warned = false; !closing_;
         changed_.wait_for(lock, 1s, [&] { return closing_; })) {
      const int64_t welcomes_before = welcomes_;
      const grpc::Status status = Serve(lock);
      const grpc::StatusCode code = status.error_code();
      // After a broken connection, the name in use may be our own.
      if (code == grpc::INVALID_ARGUMENT || code == grpc::FAILED_PRECONDITION ||
          (code == grpc::ALREADY_EXISTS && welcomes_ == 0)) {
        refusal_ = FailedPrecondition("{}", status.error_message());
        changed_.notify_all();
        return;
      }
      if (!closing_ &&
          (!std::exchange(warned, true) || welcomes_ > welcomes_before)) {
        LogWarning(
            "No connection to the coordinator at {}; trying again every "
            "second.",
            options_.coordinator);
      }
    }
  }

  // One connection, from start to end. The lock is dropped while it waits.
  grpc::Status Serve(Lock& lock) {
    grpc::ClientContext context;
    context_ = &context;
    lock.unlock();
    const std::unique_ptr<Stream> stream = stub_->Attach(&context);
    lock.lock();
    stream_ = stream.get();
    SayHello();
    for (AgentCommand command;;) {
      lock.unlock();
      const bool open = stream->Read(&command);
      lock.lock();
      if (!open) break;
      Obey(command);
    }
    stream_ = nullptr;
    context_ = nullptr;
    changed_.notify_all();
    return stream->Finish();
  }

  // The rest are called with the lock held.

  void SayHello() {
    AgentMessage message;
    AgentMessage::Hello& hello = *message.mutable_hello();
    hello.set_version(LOCKSTEP_VERSION);
    hello.mutable_node()->set_name(options_.name);
    hello.mutable_node()->set_address(options_.advertise_address);
    hello.mutable_node()->set_cpu_slots(options_.cpu_slots);
    hello.mutable_node()->set_memory_bytes(PhysicalMemoryBytes());
    for (const Worker& worker : workers_) {
      if (!worker.exited) *hello.add_running() = worker.id;
    }
    Send(message);
    message.mutable_leaving();
    if (leaving_) Send(message);
  }

  void Obey(const AgentCommand& command) {
    if (command.has_welcome()) {
      LogInfo("Joined the coordinator at {} as {}, with {} slots.",
              options_.coordinator, options_.name, options_.cpu_slots);
      ++welcomes_;
      changed_.notify_all();
    } else if (command.has_start()) {
      StartWorker(command.start());
    } else if (command.has_stop()) {
      const bool abandon = command.stop().abandon();
      for (const Worker& worker : workers_) {
        if (worker.exited || !IsSame(worker.id, command.stop().id())) continue;
        worker.process->Stop(
            abandon ? kAbandonGrace : options_.stop_grace,
            abandon ? WorkerOutcome::LOST_PEERS : WorkerOutcome::STOPPED);
      }
    }
  }

  void StartWorker(const internal::TrainTask& assignment) {
    workers_.remove_if([](const Worker& worker) { return worker.exited; });
    internal::WorkerTask task;
    internal::TrainTask& train = *task.mutable_train() = assignment;
    const v1::ResourcesSpec& resources = train.job().spec().resources();
    train.set_coordinator(options_.coordinator);
    train.set_address(options_.advertise_address);
    train.set_threads(resources.has_threads()
                          ? resources.threads()
                          : std::max(1, UsableCores() / options_.cpu_slots));
    auto process =
        leaving_
            ? FailedPrecondition(
                  "The agent on {} is shutting down. Submit the job again.",
                  options_.name)
            : WorkerProcess::Start(task);
    if (!process.ok()) {
      WorkerOutcome outcome;
      outcome.set_kind(WorkerOutcome::FAILED);
      outcome.set_message(RepairUtf8(MessageOf(process.status())));
      return ReportExit(train.id(), outcome);
    }
    Worker& worker = workers_.emplace_back(
        Worker{.id = train.id(), .process = *std::move(process)});
    LogInfo("Started rank {} of {} as process {}.", worker.id.rank(),
            worker.id.job_id(), worker.process->pid());
    AgentMessage message;
    *message.mutable_started()->mutable_id() = worker.id;
    message.mutable_started()->set_pid(worker.process->pid());
    Send(message);
    worker.monitor = std::jthread([this, &worker] { Monitor(worker); });
  }

  void ReportExit(const WorkerId& id, const WorkerOutcome& outcome) {
    LogInfo("Rank {} of {} ended as {}. {}", id.rank(), id.job_id(),
            WorkerOutcome::Kind_Name(outcome.kind()), outcome.message());
    AgentMessage message;
    *message.mutable_exited()->mutable_id() = id;
    *message.mutable_exited()->mutable_outcome() = outcome;
    Send(message);
  }

  // What is said with no connection is dropped: the next Hello tells the state.
  void Send(const AgentMessage& message) {
    if (stream_ != nullptr && !closing_) stream_->Write(message);
  }

  bool Idle() const { return std::ranges::all_of(workers_, &Worker::exited); }

  // On the worker's own thread.
  void Monitor(Worker& worker) {
    const WorkerOutcome outcome =
        worker.process->Wait([&](const std::string& line) {
          AgentMessage message;
          *message.mutable_output()->mutable_id() = worker.id;
          message.mutable_output()->set_line(line);
          const Lock lock(mutex_);
          Send(message);
        });
    const Lock lock(mutex_);
    ReportExit(worker.id, outcome);
    worker.exited = true;
    changed_.notify_all();
  }

  const Options options_;
  const std::unique_ptr<internal::ClusterService::Stub> stub_;
  std::mutex mutex_;
  std::condition_variable changed_;
  grpc::ClientContext* context_ =
      nullptr;  // While a connection is being made or used.
  Stream* stream_ = nullptr;
  int64_t welcomes_ = 0;
  absl::Status refusal_;
  bool leaving_ = false;
  bool closing_ = false;
  std::list<Worker> workers_;
  std::jthread connector_;
};

}  // namespace

std::unique_ptr<Agent> Agent::Start(Options options) {
  return std::make_unique<GrpcAgent>(std::move(options));
}

}  // namespace lockstep
