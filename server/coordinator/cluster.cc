#include "server/coordinator/cluster.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/file.h"
#include "base/units.h"
#include "server/coordinator/placement.h"

namespace lockstep {
namespace {

using internal::AgentMessage;
using internal::WorkerId;
using internal::WorkerOutcome;
using v1::Job;

auto KeyOf(const WorkerId& id) {
  return std::tuple(id.job_id(), id.attempt(), id.rank());
}

WorkerId IdOf(const std::string& job_id, int attempt, int rank) {
  WorkerId id;
  id.set_job_id(job_id);
  id.set_attempt(attempt);
  id.set_rank(rank);
  return id;
}

Job Summary(Job job) {
  job.clear_spec();
  job.clear_shape();
  return job;
}

// A dying gang reports many times. Losing its peers is only a symptom, even of
// a stop, and a rank that says why it failed explains more than one that died.
int Weight(WorkerOutcome::Kind kind) {
  constexpr std::array kAscending = {
      WorkerOutcome::COMPLETED, WorkerOutcome::LOST_PEERS,
      WorkerOutcome::STOPPED, WorkerOutcome::CRASHED, WorkerOutcome::FAILED};
  return static_cast<int>(std::ranges::find(kAscending, kind) -
                          kAscending.begin());
}

std::pair<int64_t, int64_t> QueueKey(const Job& job, int64_t arrival) {
  return {-int64_t{job.spec().resources().priority()}, arrival};
}

}  // namespace

int Cluster::NodeRecord::free_slots() const {
  return leaving ? 0
                 : std::max(0, node.cpu_slots() -
                                   static_cast<int>(occupants.size()));
}

Cluster::Actions Cluster::Apply(const Event& event,
                                const google::protobuf::Timestamp& now) {
  now_ = now;
  std::visit([this](const auto& typed) { On(typed); }, event);
  for (; ended_.size() > kMaxEndedJobs; ended_.pop_front()) {
    jobs_.erase(ended_.front());
    actions_.emplace_back(ForgetJob{ended_.front()});
  }
  return std::exchange(actions_, {});
}

const Job* Cluster::FindJob(const std::string& id) const {
  const auto found = jobs_.find(id);
  return found == jobs_.end() ? nullptr : &found->second.job;
}

std::vector<Job> Cluster::Jobs() const {
  std::map<int64_t, const Job*> by_arrival;
  for (const auto& [id, record] : jobs_)
    by_arrival[record.arrival] = &record.job;
  std::vector<Job> jobs;
  jobs.reserve(jobs_.size());
  for (const auto& [arrival, job] : by_arrival) jobs.push_back(Summary(*job));
  return jobs;
}

std::vector<v1::Node> Cluster::Nodes() const {
  std::vector<v1::Node> nodes;
  nodes.reserve(nodes_.size());
  for (const auto& [name, record] : nodes_)
    nodes.emplace_back(record.node).set_free_cpu_slots(record.free_slots());
  return nodes;
}

bool Cluster::IsRunning(const WorkerId& id) const {
  const Job* job = FindJob(id.job_id());
  return job != nullptr && job->attempt() == id.attempt() &&
         job->state() == Job::RUNNING;
}

void Cluster::On(const JobSubmitted& event) {
  JobRecord& record =
      jobs_[event.id] = {.resolved = event.job, .arrival = arrivals_++};
  Job& job = record.job;
  job.set_id(event.id);
  job.set_name(event.job.spec().name());
  job.set_state(Job::QUEUED);
  job.set_total_steps(event.job.spec().training().steps());
  *job.mutable_spec() = event.job.spec();
  *job.mutable_shape() = event.job.shape();
  *job.mutable_create_time() = now_;
  for (const std::string& notice : event.notices)
    NewJobEvent(event.id).set_notice(notice);
  queue_[QueueKey(job, record.arrival)] = event.id;
  Schedule();
}

void Cluster::On(const CancelRequested& event) {
  const auto found = jobs_.find(event.id);
  if (found == jobs_.end()) return;
  JobRecord& record = found->second;
  if (record.job.state() == Job::QUEUED) {
    queue_.erase(QueueKey(record.job, record.arrival));
    End(record, Job::CANCELLED, "Cancelled before it started.");
    Schedule();
  } else if (record.job.state() == Job::RUNNING) {
    record.job.set_message("Stopping after this step, with a checkpoint.");
    Stop(record, /*abandon=*/false);
    record.cancelled = true;
  }
}

void Cluster::On(const AgentSaid& event) {
  const AgentMessage& message = event.message;
  if (message.has_hello()) return OnHello(message.hello());
  const auto node = nodes_.find(event.node);
  if (node == nodes_.end()) return;
  if (message.has_started()) {
    if (JobRecord* record = FindLive(message.started().id())) {
      record->job.mutable_workers(message.started().id().rank())
          ->set_pid(message.started().pid());
    }
  } else if (message.has_leaving()) {
    node->second.leaving = true;
    Schedule();
  } else if (message.has_exited() &&
             node->second.occupants.erase(KeyOf(message.exited().id())) > 0) {
    OnExit(message.exited().id(), message.exited().outcome());
    Schedule();
  }
}

void Cluster::OnHello(const AgentMessage::Hello& hello) {
  const std::string& name = hello.node().name();
  NodeRecord& node = nodes_[name] = {.node = hello.node()};
  NewCommand(name).mutable_welcome();
  for (const WorkerId& id : hello.running()) {
    node.occupants.insert(KeyOf(id));
    // A job that we know was given up when this node was lost. One that we do
    // not know is from before our own start, and is left to finish.
    if (!jobs_.contains(id.job_id())) continue;
    internal::AgentCommand::StopWorker& stop = *NewCommand(name).mutable_stop();
    *stop.mutable_id() = id;
    stop.set_abandon(true);
  }
  Schedule();
}

void Cluster::On(const AgentLost& event) {
  const auto node = nodes_.extract(event.node);
  if (node.empty()) return;
  WorkerOutcome outcome;
  outcome.set_message("was lost with its agent");
  for (const auto& [job_id, attempt, rank] : node.mapped().occupants)
    OnExit(IdOf(job_id, attempt, rank), outcome);
  Schedule();
}

void Cluster::On(const internal::WorkerReport& report) {
  JobRecord* record = FindLive(report.id());
  if (record == nullptr) return;
  Job& job = record->job;
  if (report.has_ready()) {
    job.set_step(report.ready().step());
    job.set_total_steps(report.ready().total_steps());
    Publish(*record);
  } else if (report.has_notice()) {
    NewJobEvent(job.id()).set_notice(report.notice());
  } else if (report.has_step()) {
    *job.mutable_workers(report.id().rank())->mutable_metrics() = report.step();
    if (report.id().rank() != 0) return;
    job.set_step(report.step().step());
    *job.mutable_metrics() = report.step();
    if (report.step().has_validation_loss())
      job.set_validation_loss(report.step().validation_loss());
    *NewJobEvent(job.id()).mutable_step() = report.step();
  }
}

void Cluster::OnExit(const WorkerId& id, WorkerOutcome outcome) {
  JobRecord* record = FindLive(id);
  if (record == nullptr) return;
  record->live_ranks.erase(id.rank());
  v1::Worker& worker = *record->job.mutable_workers(id.rank());
  worker.set_pid(0);
  const WorkerOutcome::Kind kind = outcome.kind();
  if (kind == WorkerOutcome::CRASHED) {
    outcome.set_message(
        fmt::format("Rank {} on {} {}. Start the job again to resume from its "
                    "last checkpoint.",
                    id.rank(), worker.node(), outcome.message()));
  } else if (kind != WorkerOutcome::STOPPED &&
             worker.node() != record->job.workers(0).node()) {
    outcome.set_message(fmt::format("Rank {} on {}: {}", id.rank(),
                                    worker.node(), outcome.message()));
  }
  if (Weight(kind) > Weight(record->cause.kind())) record->cause = outcome;

  const WorkerOutcome& cause = record->cause;
  if (!record->live_ranks.empty()) {
    if (kind == WorkerOutcome::COMPLETED) return;
    record->job.set_message(cause.message());
    // After a stop, rank 0 may still be publishing the checkpoint.
    Stop(*record, /*abandon=*/kind != WorkerOutcome::STOPPED);
  } else if (cause.kind() == WorkerOutcome::COMPLETED) {
    record->job.set_model_dir(
        JoinPath(record->job.spec().output_dir(), "model"));
    End(*record, Job::SUCCEEDED, "");
  } else if (cause.kind() == WorkerOutcome::LOST_PEERS && record->cancelled) {
    End(*record, Job::CANCELLED, "Cancelled while it was starting.");
  } else {
    End(*record,
        cause.kind() == WorkerOutcome::STOPPED ? Job::CANCELLED : Job::FAILED,
        cause.message());
  }
}

Cluster::JobRecord* Cluster::FindLive(const WorkerId& id) {
  const auto found = jobs_.find(id.job_id());
  if (found == jobs_.end()) return nullptr;
  JobRecord& record = found->second;
  return record.job.attempt() == id.attempt() &&
                 record.live_ranks.contains(id.rank())
             ? &record
             : nullptr;
}

// Strictly in order, so that small jobs cannot starve a large one. Only a job
// that the whole cluster could not hold is passed over.
void Cluster::Schedule() {
  int all_slots = 0;
  for (const auto& [name, node] : nodes_)
    all_slots += node.leaving ? 0 : node.node.cpu_slots();
  std::string blocker;
  for (auto entry = queue_.begin(); entry != queue_.end();) {
    JobRecord& record = jobs_.at(entry->second);
    const int workers = record.job.spec().resources().workers();
    std::string reason;
    if (workers > all_slots) {
      reason = fmt::format(
          "It needs {}, and the connected agents have {} in all. Start more "
          "agents, or lower resources.workers.",
          Plural(workers, "slot"), all_slots);
    } else if (!blocker.empty()) {
      reason = fmt::format("It waits behind {}.", blocker);
    } else {
      std::map<std::string, int> free_slots;
      for (const auto& [name, node] : nodes_)
        free_slots[name] = node.free_slots();
      if (const auto nodes = PlaceGang(std::move(free_slots), workers)) {
        entry = queue_.erase(entry);
        Start(record, *nodes);
        continue;
      }
      blocker = record.job.id();
      reason = fmt::format("It waits for running jobs to leave {} free.",
                           Plural(workers, "slot"));
    }
    if (reason != record.job.message()) {
      record.job.set_message(reason);
      Publish(record);
    }
    ++entry;
  }
}

void Cluster::Start(JobRecord& record, const std::vector<std::string>& nodes) {
  Job& job = record.job;
  job.set_state(Job::RUNNING);
  job.clear_message();
  job.set_attempt(job.attempt() + 1);
  *job.mutable_start_time() = now_;
  record.cause.set_kind(WorkerOutcome::COMPLETED);
  for (int rank = 0; rank < std::ssize(nodes); ++rank) {
    v1::Worker& worker = *job.add_workers();
    worker.set_rank(rank);
    worker.set_node(nodes[rank]);
    record.live_ranks.insert(rank);
    internal::TrainTask& task = *NewCommand(nodes[rank]).mutable_start();
    *task.mutable_id() = IdOf(job.id(), job.attempt(), rank);
    *task.mutable_job() = record.resolved;
    nodes_.at(nodes[rank]).occupants.insert(KeyOf(task.id()));
  }
  record.resolved = {};
  Publish(record);
}

void Cluster::Stop(JobRecord& record, bool abandon) {
  if (record.abandoned || (record.job.state() == Job::STOPPING && !abandon))
    return;
  record.abandoned = abandon;
  record.job.set_state(Job::STOPPING);
  for (const int rank : record.live_ranks) {
    const std::string& node = record.job.workers(rank).node();
    if (!nodes_.contains(node)) continue;
    internal::AgentCommand::StopWorker& stop = *NewCommand(node).mutable_stop();
    *stop.mutable_id() = IdOf(record.job.id(), record.job.attempt(), rank);
    stop.set_abandon(abandon);
  }
  Publish(record);
}

void Cluster::End(JobRecord& record, Job::State state,
                  const std::string& message) {
  record.job.set_state(state);
  record.job.set_message(message);
  *record.job.mutable_end_time() = now_;
  record.resolved = {};
  ended_.push_back(record.job.id());
  Publish(record);
}

void Cluster::Publish(const JobRecord& record) {
  *NewJobEvent(record.job.id()).mutable_job() = Summary(record.job);
}

v1::JobEvent& Cluster::NewJobEvent(const std::string& job_id) {
  return std::get<TellWatchers>(actions_.emplace_back(TellWatchers{job_id}))
      .event;
}

internal::AgentCommand& Cluster::NewCommand(const std::string& node) {
  return std::get<TellAgent>(actions_.emplace_back(TellAgent{node})).command;
}

}  // namespace lockstep
