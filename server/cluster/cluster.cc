#include "server/cluster/cluster.h"

#include <algorithm>

#include "base/buckets.h"
#include "base/file.h"
#include "base/storage_area.h"
#include "output/exports.h"
#include "output/output_layout.h"

namespace lockstep {

using event::Verb;
using internal::StoredJob;
using v1::Job;

Cluster::Cluster(Policy policy, StoredCluster state, Seconds uptime)
    : policy_(std::move(policy)),
      transition_(uptime),
      ledger_(std::move(state.users), transition_) {
  for (internal::StoredNode& stored : state.nodes) {
    NodeRecord& node = nodes_.records()[stored.node().name()];
    node.stored = std::move(stored);
    node.heard_at = uptime;
    if (!node.stored.present()) continue;
    nodes_.Admit(node, node.stored.node());
    node.awaited = awaiting_nodes_ = true;
    reconsider_at_ = uptime + policy_.lease;
  }
  for (auto& [stored, resolved] : state.jobs) {
    JobRecord& record = jobs_.Add(std::move(stored), std::move(resolved));
    record.pool = nodes_.PoolOf(record.attempt().gpu_model());
    // The first version of the database had no accounts.
    ledger_.Charge(record);
    needs_.Add(record);
    if (!record.attempt().live_ranks().empty()) gangs_.Inherit(record);
  }
}

absl::StatusOr<ClusterActions> Cluster::Apply(ClusterEvent event,
                                              const Moment& now) {
  transition_.Begin(now);
  RETURN_IF_ERROR(std::visit([this](auto& typed) { return On(typed); }, event));
  needs_.Update();
  if (transition_.TakeReschedule()) Schedule();
  for (const std::string& id : transition_.TakeQueued()) {
    const JobRecord& record = *jobs_.Find(id);
    if (record.job().state() == Job::QUEUED)
      transition_.Publish(Summarize(record));
  }
  jobs_.ForgetOldest();
  return transition_.TakeActions();
}

absl::StatusOr<const JobRecord*> Cluster::FindJob(const std::string& id) const {
  if (const JobRecord* record = jobs_.Find(id)) return record;
  return Error(absl::StatusCode::kNotFound,
               "There is no job \"{:.100}\". `lockstep jobs` lists them.", id);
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
  const JobRecord* record = jobs_.Find(id.job_id());
  return record != nullptr && record->has_gang() &&
         record->job().attempt() == id.attempt() &&
         record->stored.attempt().stop() < StoredJob::ABANDON;
}

absl::Status Cluster::CheckPrerequisite(const std::string& id) const {
  if (id.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const JobRecord* record, FindJob(id));
  if (!record->job().has_end_time() || record->job().state() == Job::SUCCEEDED)
    return absl::OkStatus();
  return FailedPrecondition(
      "{} ended without succeeding. Submit it again, and name the new job.",
      id);
}

absl::Status Cluster::CheckSubmission(const event::JobSubmitted& event) const {
  RETURN_IF_ERROR(jobs_.CheckOutputIsFree(event.real_output_dir));
  RETURN_IF_ERROR(CheckPrerequisite(event.after));
  if (event.after.empty()) return absl::OkStatus();
  const v1::JobSpec& earlier = jobs_.Find(event.after)->stored.spec();
  const std::string& model = event.fitted.model().path();
  if (ExportsMergedModel(earlier) ||
      (model != JoinPath(earlier.output_dir(), kModelLink) &&
       model != JoinPath(earlier.output_dir(), kBestLink)))
    return absl::OkStatus();
  return InvalidArgument(
      "model.path is {}, but {} has export.merged: false, so it writes no "
      "model. Name its base model, and set model.adapter to {}.",
      model, event.after, ResultPath(earlier));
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
  Job job = record.Summary();
  if (job.state() == Job::QUEUED) job.set_message(ExplainQueued(record));
  return job;
}

std::string Cluster::ExplainQueued(const JobRecord& record) const {
  if (record.is_deferred()) {
    if (!record.hub_problem.empty())
      return fmt::format(
          "It waits for {}, and keeps trying. {}",
          record.hub_problem.find(kBucketScheme) == std::string::npos
              ? "the Hub"
              : "a bucket",
          record.hub_problem);
    return record.stored.prerequisite() == StoredJob::MET
               ? "It waits for its model to be read."
               : fmt::format("It waits for {} to succeed.",
                             record.job().after());
  }
  if (awaiting_nodes_)
    return "It waits for agents to find the restarted coordinator.";
  const std::string reason =
      ExplainWait(record, nodes_, capacity_, transition_.uptime());
  const std::string rule = fair_share_.ExplainWait(record);
  return rule.empty() ? reason : reason + " " + rule;
}

absl::Status Cluster::On(event::JobSubmitted& event) {
  RETURN_IF_ERROR(jobs_.CheckRoomFor(1));
  RETURN_IF_ERROR(CheckSubmission(event));
  StoredJob stored;
  *stored.mutable_spec() = std::move(event.fitted);
  stored.set_request_id(event.request_id);
  stored.set_request_checksum(event.request_checksum);
  stored.set_real_output_dir(event.real_output_dir);
  stored.set_by_admin(event.by_admin);
  stored.set_owes_tracking(policy_.tracks_jobs);
  if (!event.after.empty()) stored.set_prerequisite(StoredJob::AWAITED);
  Job& job = *stored.mutable_job();
  job.set_id(event.id);
  job.set_name(stored.spec().name());
  job.set_owner(event.owner);
  job.set_after(event.after);
  job.set_sweep(event.sweep);
  if (!policy_.storage.empty()) {
    const std::string area = StorageAreaFor(policy_.storage, event.owner);
    job.set_in_storage(IsAtOrUnder(event.real_output_dir, area) &&
                       IsAtOrUnder(stored.spec().output_dir(), area));
  }
  job.set_state(Job::QUEUED);
  job.set_total_steps(stored.spec().training().steps());
  *job.mutable_create_time() = transition_.time();
  JobRecord& record = jobs_.Add(std::move(stored), std::move(event.job));
  if (record.is_deferred() && jobs_.Find(event.after)->job().has_end_time())
    jobs_.MeetPrerequisite(record);
  Admit(record, event.notices);
  return absl::OkStatus();
}

absl::Status Cluster::On(event::JobResolved& event) {
  JobRecord* record = jobs_.Find(event.id);
  if (record == nullptr || record->job().has_end_time())
    return absl::OkStatus();
  if (BlameOf(event.status) == Blame::kNobody) {
    const std::string problem = MessageOf(event.status);
    if (std::exchange(record->hub_problem, problem) != problem)
      transition_.NoteQueued(event.id);
    return absl::OkStatus();
  }
  if (!event.status.ok()) {
    jobs_.End(*record, Job::FAILED, MessageOf(event.status));
    return absl::OkStatus();
  }
  record->resolved = std::move(event.job);
  *record->stored.mutable_spec() = std::move(event.fitted);
  record->stored.clear_prerequisite();
  const bool is_paused = record->job().state() == Job::PAUSED;
  Admit(*record, event.notices);
  if (is_paused) jobs_.Pause(*record, record->job().message());
  return absl::OkStatus();
}

void Cluster::Admit(JobRecord& record,
                    const std::vector<std::string>& notices) {
  needs_.Add(record);
  transition_.Add(action::InputsChanged{record.id()});
  transition_.Add(action::JobChanged{record.id()});
  for (const std::string& notice : notices)
    transition_.NotifyLastingly(record, notice);
  if (record.resources().device() == v1::ResourcesSpec::DEVICE_AUTO) {
    devices_undecided_ = true;
    // A node may have joined since the job was fitted.
    if (!PresentPools().empty()) DecideDevices();
  }
  jobs_.Enqueue(record, /*keeps_place=*/true);
}

absl::Status Cluster::On(const event::JobTracked& event) {
  if (JobRecord* record = jobs_.Find(event.id)) {
    record->stored.clear_owes_tracking();
    transition_.Add(action::JobChanged{event.id});
  }
  return absl::OkStatus();
}

absl::Status Cluster::On(const event::JobRequest& request) {
  RETURN_IF_ERROR(FindJob(request.id).status());
  JobRecord& record = *jobs_.Find(request.id);
  const bool ended = record.job().has_end_time();
  // From here on it waits for its owner, or not at all.
  if (request.verb != Verb::kDelete && record.job().idle()) {
    record.job().clear_idle();
    transition_.Publish(record);
  }
  if (request.verb == Verb::kCancel) return Cancel(record);
  if (request.verb == Verb::kDelete) {
    if (!ended) {
      return FailedPrecondition("{} has not ended. Cancel it first.",
                                request.id);
    }
    jobs_.Forget(record);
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

absl::Status Cluster::On(const event::MoveRequest& request) {
  RETURN_IF_ERROR(FindJob(request.id).status());
  return mover_.MoveOff(*jobs_.Find(request.id), request.node);
}

absl::Status Cluster::On(const event::AgentSaid& event) {
  RETURN_IF_ERROR(members_.On(event));
  if (!event.message.has_hello()) return absl::OkStatus();
  DecideDevices();
  needs_.Repeat();
  return absl::OkStatus();
}

absl::Status Cluster::On(const event::Tick& /*tick*/) {
  needs_.Reconsider();
  members_.CheckNodes();
  gangs_.CheckGangs();
  mover_.CheckStragglers(jobs_.gangs(), transition_.uptime());
  if (reconsider_at_ <= transition_.uptime()) transition_.Reschedule();
  return absl::OkStatus();
}

absl::Status Cluster::Cancel(JobRecord& record) {
  const Job::State state = record.job().state();
  if (state == Job::SUCCEEDED || state == Job::FAILED) {
    return FailedPrecondition("{} has already {}.", record.id(),
                              state == Job::FAILED ? "failed" : "succeeded");
  }
  if (record.has_gang()) {
    gangs_.StopGracefully(record, StoredJob::CANCEL,
                          "Stopping after this step, with a checkpoint.");
  } else if (state != Job::CANCELLED) {
    jobs_.End(record, Job::CANCELLED,
              record.job().attempt() == 0 ? "Cancelled before it started."
                                          : "Cancelled while it waited.");
  }
  return absl::OkStatus();
}

void Cluster::Pause(JobRecord& record) {
  if (record.has_gang()) {
    gangs_.StopGracefully(record, StoredJob::PAUSE,
                          "Pausing after this step, with a checkpoint.");
  } else if (record.job().state() == Job::QUEUED) {
    jobs_.Pause(record, "Paused while it waited.");
  }
}

void Cluster::Resume(JobRecord& record) {
  if (record.job().state() == Job::PAUSED) {
    jobs_.Enqueue(record, /*keeps_place=*/false);
  } else if (record.attempt().intent() == StoredJob::PAUSE) {
    record.attempt().set_intent(StoredJob::REQUEUE);
    record.job().set_message("It starts again once it has stopped.");
    transition_.Publish(record);
  }
}

// For jobs that said `auto` while there was no node to go by.
void Cluster::DecideDevices() {
  if (!std::exchange(devices_undecided_, false)) return;
  std::optional<bool> gpus;
  for (auto& [id, record] : jobs_.records()) {
    if (record.resources().device() != v1::ResourcesSpec::DEVICE_AUTO ||
        record.job().has_end_time())
      continue;
    if (!gpus) gpus = std::ranges::any_of(PresentPools(), &DevicePool::is_gpu);
    record.stored.mutable_spec()->mutable_resources()->set_device(
        *gpus ? v1::ResourcesSpec::DEVICE_CUDA : v1::ResourcesSpec::DEVICE_CPU);
    transition_.Add(action::JobChanged{id});
  }
}

void Cluster::Schedule() {
  // Until the nodes are back, jobs would be preempted or shrunk for nothing.
  // But one that is dead must not hold up the rest for more than a lease.
  if (awaiting_nodes_) {
    awaiting_nodes_ = transition_.uptime() < reconsider_at_ &&
                      std::ranges::any_of(
                          nodes_.records(),
                          [](const auto& node) { return node.second.awaited; });
    if (awaiting_nodes_) return;
  }
  capacity_ = CountCapacity(nodes_);
  const ServingOrder order = fair_share_.Order(jobs_.line());
  const Decisions decisions =
      Decide(order, nodes_, capacity_, transition_.uptime());
  reconsider_at_ = decisions.reconsider_at;
  for (const Decisions::Start& start : decisions.starts) {
    launcher_.Start(start);
    gangs_.Supervise(*start.job);
    capacity_[start.pool].free -= start.workers;
  }
  for (const auto& [victim, for_job] : decisions.preemptions) {
    victim->attempt().set_preempted(true);
    gangs_.StopGracefully(
        *victim, StoredJob::REQUEUE,
        fmt::format("It makes room for {}, and goes on later from a "
                    "checkpoint of this step.",
                    for_job->id()));
  }
  for (JobRecord* record : decisions.growths) {
    gangs_.StopGracefully(*record, StoredJob::REQUEUE,
                          "It saves this step, to go on with more workers.");
  }
  fair_share_.NoteServed(order, capacity_);
}

}  // namespace lockstep
