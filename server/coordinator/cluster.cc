#include "server/coordinator/cluster.h"

#include <algorithm>

namespace lockstep {

using internal::StoredJob;
using v1::Job;

Cluster::Cluster(Policy policy, StoredState state, Seconds uptime)
    : policy_(std::move(policy)), now_{uptime} {
  for (internal::StoredNode& stored : state.nodes) {
    NodeRecord& node = nodes_.records()[stored.node().name()];
    node.stored = std::move(stored);
    node.heard_at = uptime;
    if (!node.stored.present()) continue;
    nodes_.Admit(node, node.stored.node());
    node.awaited = awaiting_nodes_ = true;
  }
  for (auto& [stored, resolved] : state.jobs) {
    JobRecord& record = jobs_[stored.job().id()];
    record.stored = std::move(stored);
    record.resolved = std::move(resolved);
    record.pool = nodes_.PoolOf(record.attempt().gpu_model());
    counter_ =
        std::max({counter_, record.stored.arrived(), record.stored.ended()});
    Index(record);
    if (record.attempt().live_ranks().empty()) continue;
    gangs_[record.key()] = &record;
    record.started_at = record.grows_after = uptime;
    BeginObserving(record);
    if (record.attempt().stop() >= StoredJob::ABANDON)
      record.killed_at = uptime;
    for (const v1::Worker& worker : record.job().workers()) {
      NodeRecord& node = nodes_.records()[worker.node()];
      record.hosts.push_back(&node);
      if (!record.IsLive(worker.rank())) continue;
      nodes_.Occupy(node, KeyOf(record.IdOf(worker.rank())), worker.gpu());
      record.hang_detector.Add(worker.rank(), uptime);
    }
  }
}

absl::StatusOr<Cluster::Actions> Cluster::Apply(Event event, const Now& now) {
  now_ = now;
  RETURN_IF_ERROR(std::visit([this](auto& typed) { return On(typed); }, event));
  if (std::exchange(reschedule_, false)) Schedule();
  for (const std::string& id : std::exchange(newly_queued_, {})) {
    if (jobs_.at(id).job().state() == Job::QUEUED) Publish(jobs_.at(id));
  }
  while (ended_.size() > kMaxEndedJobs) Forget(*ended_.begin()->second);
  return std::exchange(actions_, {});
}

absl::StatusOr<const JobRecord*> Cluster::FindJob(const std::string& id) const {
  const auto found = jobs_.find(id);
  if (found != jobs_.end()) return &found->second;
  return Error(absl::StatusCode::kNotFound,
               "There is no job \"{:.100}\". `lockstep jobs` lists them.", id);
}

const JobRecord* Cluster::FindRequest(const std::string& request_id) const {
  const auto found = by_request_.find(request_id);
  return found == by_request_.end() ? nullptr : found->second;
}

absl::Status Cluster::CheckOutputIsFree(
    const std::string& real_output_dir) const {
  for (const auto& [id, record] : jobs_) {
    const StoredJob& stored = record.stored;
    // The first release did not store the real path.
    const std::string& theirs = stored.real_output_dir().empty()
                                    ? stored.spec().output_dir()
                                    : stored.real_output_dir();
    if (theirs != real_output_dir || record.job().has_end_time() ||
        stored.attempt().intent() == StoredJob::CANCEL)
      continue;
    return FailedPrecondition(
        "output_dir {} is in use by {}, which has not ended. Cancel that job, "
        "or choose another folder.",
        stored.spec().output_dir(), id);
  }
  return absl::OkStatus();
}

std::vector<DevicePool> Cluster::PresentPools() const {
  std::vector<bool> present(nodes_.pools().size());
  for (const auto& [name, node] : nodes_.records()) {
    for (const NodeRecord::Shelf& shelf : node.shelves)
      present[shelf.pool] = true;
  }
  std::vector<DevicePool> pools;
  for (size_t pool = 0; pool < present.size(); ++pool) {
    if (present[pool]) pools.push_back(nodes_.pools()[pool]);
  }
  return pools;
}

bool Cluster::IsCurrent(const internal::WorkerId& id) const {
  const auto found = jobs_.find(id.job_id());
  return found != jobs_.end() && found->second.has_gang() &&
         found->second.job().attempt() == id.attempt() &&
         found->second.stored.attempt().stop() < StoredJob::ABANDON;
}

v1::Job Cluster::Describe(const JobRecord& record) const {
  Job job = Summarize(record);
  *job.mutable_spec() = record.stored.spec();
  *job.mutable_shape() = record.resolved.shape();
  *job.mutable_failures() = record.job().failures();
  *job.mutable_notices() = record.job().notices();
  return job;
}

v1::Job Cluster::Summarize(const JobRecord& record) const {
  Job job = record.job();
  job.clear_notices();
  job.mutable_failures()->DeleteSubrange(0,
                                         std::max(0, job.failures_size() - 1));
  if (job.state() != Job::QUEUED) return job;
  job.set_message(awaiting_nodes_
                      ? "It waits for agents to find the restarted coordinator."
                      : ExplainWait(record, nodes_, capacity_, now_.uptime));
  return job;
}

absl::Status Cluster::On(JobSubmitted& event) {
  if (jobs_.size() - ended_.size() - gangs_.size() >= kMaxWaitingJobs) {
    return Error(
        absl::StatusCode::kResourceExhausted,
        "{} jobs are queued or paused, which is the limit. Cancel some, or "
        "wait.",
        kMaxWaitingJobs);
  }
  RETURN_IF_ERROR(CheckOutputIsFree(event.real_output_dir));
  JobRecord& record = jobs_[event.id];
  record.resolved = std::move(event.job);
  *record.stored.mutable_spec() = std::move(event.fitted);
  record.stored.set_created(++counter_);
  record.stored.set_arrived(counter_);
  record.stored.set_request_id(event.request_id);
  record.stored.set_request_checksum(event.request_checksum);
  record.stored.set_real_output_dir(event.real_output_dir);
  Job& job = record.job();
  job.set_id(event.id);
  job.set_name(record.stored.spec().name());
  job.set_state(Job::QUEUED);
  job.set_total_steps(record.stored.spec().training().steps());
  *job.mutable_create_time() = now_.time;
  Index(record);
  actions_.emplace_back(JobChanged{event.id});
  for (const std::string& notice : event.notices)
    NotifyLastingly(record, notice);
  if (record.resources().device() == v1::ResourcesSpec::DEVICE_AUTO) {
    devices_undecided_ = true;
    // A node may have joined since the job was fitted.
    if (!PresentPools().empty()) DecideDevices();
  }
  newly_queued_.push_back(event.id);
  reschedule_ = true;
  return absl::OkStatus();
}

absl::Status Cluster::On(const JobRequest& request) {
  RETURN_IF_ERROR(FindJob(request.id).status());
  JobRecord& record = jobs_.at(request.id);
  const bool ended = record.job().has_end_time();
  if (request.verb == Verb::kCancel) return Cancel(record);
  if (request.verb == Verb::kDelete) {
    if (!ended) {
      return FailedPrecondition("{} has not ended. Cancel it first.",
                                request.id);
    }
    Forget(record);
  } else if (ended || record.attempt().intent() == StoredJob::CANCEL) {
    return FailedPrecondition(
        "{} {}. Submit it again to go on from its checkpoint.", request.id,
        ended ? "has ended" : "is being cancelled");
  } else if (request.verb == Verb::kPause) {
    Pause(record);
  } else {
    Resume(record);
  }
  return absl::OkStatus();
}

absl::Status Cluster::On(const Tick& /*tick*/) {
  CheckNodes();
  CheckGangs();
  CheckStragglers();
  if (reconsider_at_ <= now_.uptime) reschedule_ = true;
  return absl::OkStatus();
}

absl::Status Cluster::Cancel(JobRecord& record) {
  const Job::State state = record.job().state();
  if (state == Job::SUCCEEDED || state == Job::FAILED) {
    return FailedPrecondition("{} has already {}.", record.id(),
                              state == Job::FAILED ? "failed" : "succeeded");
  }
  if (record.has_gang()) {
    StopGracefully(record, StoredJob::CANCEL,
                   "Stopping after this step, with a checkpoint.");
  } else if (state != Job::CANCELLED) {
    End(record, Job::CANCELLED,
        record.job().attempt() == 0 ? "Cancelled before it started."
                                    : "Cancelled while it waited.");
  }
  return absl::OkStatus();
}

void Cluster::Pause(JobRecord& record) {
  if (record.has_gang()) {
    StopGracefully(record, StoredJob::PAUSE,
                   "Pausing after this step, with a checkpoint.");
  } else if (record.job().state() == Job::QUEUED) {
    line_.erase(record.key());
    record.job().set_state(Job::PAUSED);
    record.job().set_message("Paused while it waited.");
    Publish(record);
    reschedule_ = true;
  }
}

void Cluster::Resume(JobRecord& record) {
  if (record.job().state() == Job::PAUSED) {
    record.stored.set_arrived(++counter_);
    record.job().set_state(Job::QUEUED);
    line_[record.key()] = &record;
    newly_queued_.push_back(record.id());
    reschedule_ = true;
  } else if (record.attempt().intent() == StoredJob::PAUSE) {
    record.attempt().set_intent(StoredJob::REQUEUE);
    record.job().set_message("It starts again once it has stopped.");
    Publish(record);
  }
}

void Cluster::Index(JobRecord& record) {
  by_age_[record.stored.created()] = &record;
  if (!record.stored.request_id().empty())
    by_request_[record.stored.request_id()] = &record;
  if (record.job().has_end_time()) {
    ended_[record.stored.ended()] = &record;
    v1::ResolvedJob shape_alone;
    *shape_alone.mutable_shape() = record.resolved.shape();
    record.resolved = std::move(shape_alone);
  } else if (record.job().state() != Job::PAUSED) {
    line_[record.key()] = &record;
  }
}

void Cluster::Forget(JobRecord& record) {
  std::string id = record.id();  // It must outlast the record.
  by_age_.erase(record.stored.created());
  by_request_.erase(record.stored.request_id());
  ended_.erase(record.stored.ended());
  jobs_.erase(id);
  actions_.emplace_back(JobChanged{std::move(id)});
}

void Cluster::Schedule() {
  // Until the nodes are back, jobs would be preempted or shrunk for nothing.
  if (awaiting_nodes_) {
    awaiting_nodes_ = std::ranges::any_of(
        nodes_.records(), [](const auto& node) { return node.second.awaited; });
    if (awaiting_nodes_) return;
  }
  capacity_ = CountCapacity(nodes_);
  const Decisions decisions =
      Decide(line_, gangs_, nodes_, capacity_, now_.uptime);
  reconsider_at_ = decisions.reconsider_at;
  for (const Decisions::Start& start : decisions.starts) {
    Start(start);
    capacity_[start.pool].free -= start.workers;
  }
  for (const auto& [victim, for_job] : decisions.preemptions) {
    StopGracefully(*victim, StoredJob::REQUEUE,
                   fmt::format("It makes room for {}, and goes on later from a "
                               "checkpoint of this step.",
                               for_job->id()));
  }
  for (JobRecord* record : decisions.growths) {
    StopGracefully(*record, StoredJob::REQUEUE,
                   "It saves this step, to go on with more workers.");
  }
}

void Cluster::End(JobRecord& record, Job::State state,
                  const std::string& message) {
  line_.erase(record.key());
  record.job().set_state(state);
  record.job().set_message(message);
  *record.job().mutable_end_time() = now_.time;
  record.stored.set_ended(++counter_);
  if (state == Job::FAILED) ++tally_.failed_jobs;
  Index(record);
  Publish(record);
  reschedule_ = true;
}

void Cluster::Publish(const JobRecord& record) {
  actions_.emplace_back(JobChanged{record.id()});
  *NewJobEvent(record).mutable_job() = Summarize(record);
}

void Cluster::Notify(const JobRecord& record, const std::string& notice) {
  NewJobEvent(record).set_notice(notice);
}

void Cluster::NotifyLastingly(JobRecord& record, const std::string& notice) {
  // The record is stored again at every step, so it must stay small.
  constexpr int kMostKept = 40;
  Notify(record, notice);
  Job& job = record.job();
  if (job.notices_size() > kMostKept ||
      std::ranges::count(job.notices(), notice) > 0)
    return;
  job.add_notices(job.notices_size() < kMostKept
                      ? notice
                      : "There are more notices. `lockstep preview` and "
                        "`lockstep logs` show them.");
}

v1::JobEvent& Cluster::NewJobEvent(const JobRecord& record) {
  return std::get<TellWatchers>(
             actions_.emplace_back(TellWatchers{record.id()}))
      .event;
}

internal::AgentCommand& Cluster::NewCommand(const NodeRecord& node) {
  return std::get<TellAgent>(actions_.emplace_back(TellAgent{node.name()}))
      .command;
}

}  // namespace lockstep
