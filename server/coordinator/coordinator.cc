#include "server/coordinator/coordinator.h"

#include <google/protobuf/util/time_util.h>

#include <algorithm>
#include <random>

#include "base/logging.h"
#include "base/machine.h"
#include "config/fit.h"
#include "config/resolve.h"

namespace lockstep {
namespace {

constexpr size_t kMaxQueuedJobs = 10'000;

absl::Status AttemptIsOver() {
  return absl::AbortedError("the job is stopping");
}

// A job is planned for the roomiest node. With none connected there is only our
// own machine to go by, which is no ground for refusing it.
absl::Status Fit(v1::ResolvedJob& job, const std::vector<v1::Node>& nodes) {
  if (job.spec().resources().device() == v1::ResourcesSpec::DEVICE_CUDA) {
    return InvalidArgument(
        "resources.device is cuda, but this release has only the CPU back end. "
        "Use cpu or auto.");
  }
  const auto largest =
      std::ranges::max_element(nodes, {}, &v1::Node::memory_bytes);
  const v1::Plan plan =
      FitJob(job, nodes.empty()
                      ? CpuNode(PhysicalMemoryBytes(), 1)
                      : CpuNode(largest->memory_bytes(), largest->cpu_slots()));
  return plan.fits() || nodes.empty() ? absl::OkStatus()
                                      : FailedPrecondition("{}", plan.advice());
}

}  // namespace

absl::StatusOr<v1::Job> Coordinator::CreateJob(const v1::JobSpec& spec) {
  // Without the lock, since this reads files and may ask the Hub.
  ASSIGN_OR_RETURN(Resolution resolution,
                   ResolveJob(spec, ResolveFor::kTraining));
  RETURN_IF_ERROR(Fit(resolution.job, ListNodes()));
  const Lock lock(mutex_);
  if (cluster_.queue_length() >= kMaxQueuedJobs) {
    return Error(
        absl::StatusCode::kResourceExhausted,
        "{} jobs are queued, which is the limit. Cancel some, or wait.",
        kMaxQueuedJobs);
  }
  // Random, so that workers that outlived an earlier coordinator are not
  // mistaken.
  std::string id;
  while (id.empty() || cluster_.FindJob(id) != nullptr)
    id = fmt::format("job-{:08x}", std::random_device()());
  Apply(Cluster::JobSubmitted{id, std::move(resolution.job),
                              std::move(resolution.notices)});
  return Find(id);
}

absl::StatusOr<v1::Job> Coordinator::GetJob(const std::string& id) {
  const Lock lock(mutex_);
  return Find(id);
}

absl::StatusOr<v1::Job> Coordinator::CancelJob(const std::string& id) {
  const Lock lock(mutex_);
  ASSIGN_OR_RETURN(const v1::Job job, Find(id));
  if (job.state() == v1::Job::SUCCEEDED || job.state() == v1::Job::FAILED) {
    return FailedPrecondition(
        "{} has already {}.", id,
        job.state() == v1::Job::FAILED ? "failed" : "succeeded");
  }
  Apply(Cluster::CancelRequested{id});
  return Find(id);
}

std::vector<v1::Job> Coordinator::ListJobs() {
  const Lock lock(mutex_);
  return cluster_.Jobs();
}

std::vector<v1::Node> Coordinator::ListNodes() {
  const Lock lock(mutex_);
  return cluster_.Nodes();
}

template <typename Entry, int64_t kCapacity>
absl::StatusOr<Coordinator::Page<Entry>> Coordinator::Read(
    const std::string& id, History<Entry, kCapacity> JobStreams::*series,
    int64_t& cursor, bool follow, const Gone& gone) {
  Lock lock(mutex_);
  const auto over = [&] {
    return !follow || cluster_.FindJob(id) == nullptr ||
           cluster_.FindJob(id)->has_end_time();
  };
  RETURN_IF_ERROR(Await(lock, gone, [&] {
    return over() || (streams_[id].*series).last() > cursor;
  }));
  if (cluster_.FindJob(id) == nullptr) return Find(id).status();
  const auto& history = streams_[id].*series;
  Page<Entry> page{.entries = history.ReadAfter(cursor)};
  page.last = over() && cursor == history.last();
  return page;
}

absl::StatusOr<Coordinator::Page<v1::JobEvent>> Coordinator::ReadEvents(
    const std::string& id, int64_t& cursor, const Gone& gone) {
  return Read(id, &JobStreams::events, cursor, /*follow=*/true, gone);
}

absl::StatusOr<Coordinator::Page<v1::LogLine>> Coordinator::ReadLogs(
    const std::string& id, int64_t& cursor, bool follow, const Gone& gone) {
  return Read(id, &JobStreams::logs, cursor, follow, gone);
}

absl::Status Coordinator::AttachAgent(const internal::AgentMessage& hello) {
  const v1::Node& node = hello.hello().node();
  if (node.name().empty() || node.name().size() > 255 || node.cpu_slots() < 1 ||
      node.cpu_slots() > kMaxWorkers) {
    return InvalidArgument(
        "An agent needs a name of 1 to 255 bytes, and 1 to {} slots.",
        kMaxWorkers);
  }
  const Lock lock(mutex_);
  if (!outboxes_.try_emplace(node.name()).second) {
    return Error(
        absl::StatusCode::kAlreadyExists,
        "An agent named {} is already connected. Give this one another --name.",
        node.name());
  }
  LogInfo("Node {} joined with {} slots.", node.name(), node.cpu_slots());
  Apply(Cluster::AgentSaid{node.name(), hello});
  return absl::OkStatus();
}

void Coordinator::HearAgent(const std::string& node,
                            const internal::AgentMessage& message) {
  const Lock lock(mutex_);
  if (message.has_output() &&
      cluster_.FindJob(message.output().id().job_id()) != nullptr) {
    v1::LogLine& line =
        streams_[message.output().id().job_id()].logs.Append({});
    line.set_rank(message.output().id().rank());
    line.set_text(message.output().line());
    changed_.notify_all();
  } else if (!message.has_hello()) {
    Apply(Cluster::AgentSaid{node, message});
  }
}

absl::StatusOr<std::vector<internal::AgentCommand>> Coordinator::TakeCommands(
    const std::string& node, const Gone& gone) {
  Lock lock(mutex_);
  RETURN_IF_ERROR(Await(lock, gone, [&] {
    return !outboxes_.contains(node) || !outboxes_[node].empty();
  }));
  if (!outboxes_.contains(node)) return absl::CancelledError();
  return std::exchange(outboxes_[node], {});
}

void Coordinator::DetachAgent(const std::string& node) {
  const Lock lock(mutex_);
  outboxes_.erase(node);
  // Our own exit is no fault of the node's, and its jobs go on without us.
  if (closed_) return;
  LogInfo("Node {} left.", node);
  Apply(Cluster::AgentLost{node});
}

void Coordinator::HearWorker(const internal::WorkerReport& report) {
  const Lock lock(mutex_);
  Apply(report);
}

absl::Status Coordinator::PutValue(const internal::PutValueRequest& request) {
  const Lock lock(mutex_);
  if (!cluster_.IsRunning(request.id())) return AttemptIsOver();
  streams_[request.id().job_id()].rendezvous[request.key()] = request.value();
  changed_.notify_all();
  return absl::OkStatus();
}

absl::StatusOr<std::string> Coordinator::GetValue(
    const internal::GetValueRequest& request, const Gone& gone) {
  Lock lock(mutex_);
  const std::string& id = request.id().job_id();
  RETURN_IF_ERROR(Await(lock, gone, [&] {
    return !cluster_.IsRunning(request.id()) ||
           streams_[id].rendezvous.contains(request.key());
  }));
  if (!cluster_.IsRunning(request.id())) return AttemptIsOver();
  return streams_[id].rendezvous[request.key()];
}

void Coordinator::Close() {
  const Lock lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

void Coordinator::Apply(const Cluster::Event& event) {
  Cluster::Actions actions =
      cluster_.Apply(event, google::protobuf::util::TimeUtil::GetCurrentTime());
  for (auto& action : actions)
    std::visit([this](auto& typed) { Perform(typed); }, action);
  changed_.notify_all();
}

void Coordinator::Perform(Cluster::TellAgent& action) {
  const auto outbox = outboxes_.find(action.node);
  if (outbox != outboxes_.end())
    outbox->second.push_back(std::move(action.command));
}

void Coordinator::Perform(Cluster::TellWatchers& action) {
  JobStreams& streams = streams_[action.job_id];
  if (action.event.has_job()) {
    const v1::Job& job = action.event.job();
    LogInfo("{} is {} at step {}. {}", job.id(),
            v1::Job::State_Name(job.state()), job.step(), job.message());
    if (job.state() != v1::Job::RUNNING) streams.rendezvous.clear();
  }
  action.event.set_cursor(streams.events.last() + 1);
  streams.events.Append(std::move(action.event));
}

void Coordinator::Perform(Cluster::ForgetJob& action) {
  streams_.erase(action.job_id);
}

absl::StatusOr<v1::Job> Coordinator::Find(const std::string& id) const {
  if (const v1::Job* job = cluster_.FindJob(id)) return *job;
  return Error(absl::StatusCode::kNotFound,
               "There is no job \"{:.100}\". `lockstep jobs` lists them.", id);
}

absl::Status Coordinator::Await(Lock& lock, const Gone& gone,
                                const std::function<bool()>& ready) {
  // gRPC's synchronous API can only be asked whether a caller has left.
  constexpr std::chrono::milliseconds kPollInterval(500);
  while (!ready()) {
    if (closed_)
      return absl::UnavailableError("the coordinator is shutting down");
    if (gone()) return absl::CancelledError();
    changed_.wait_for(lock, kPollInterval);
  }
  return absl::OkStatus();
}

}  // namespace lockstep
