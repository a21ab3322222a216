// Cluster: a gang starts, reports, stops, and is judged.
#include <algorithm>
#include <array>
#include <cmath>

#include "base/file.h"
#include "base/units.h"
#include "server/coordinator/cluster.h"
#include "server/coordinator/placement.h"

namespace lockstep {

using internal::StoredJob;
using internal::WorkerId;
using internal::WorkerOutcome;
using v1::Job;

namespace {

constexpr int kMaxFailuresKept = 10;

// A dying gang reports many times. Losing its peers is only a symptom, even of
// a stop, and a rank that says why it failed explains more than one that died.
int Weight(WorkerOutcome::Kind kind) {
  constexpr std::array kAscending = {
      WorkerOutcome::COMPLETED,   WorkerOutcome::LOST_PEERS,
      WorkerOutcome::INTERRUPTED, WorkerOutcome::STOPPED,
      WorkerOutcome::CRASHED,     WorkerOutcome::DISTURBED,
      WorkerOutcome::UNABLE,      WorkerOutcome::FAULTED,
      WorkerOutcome::FAILED};
  return static_cast<int>(std::ranges::find(kAscending, kind) -
                          kAscending.begin());
}

// How the rest of a gang is stopped when one rank has ended so.
StoredJob::Stop ConsequenceOf(WorkerOutcome::Kind kind) {
  switch (kind) {
    case WorkerOutcome::COMPLETED:
      return StoredJob::NOT_STOPPED;
    case WorkerOutcome::STOPPED:
      return StoredJob::SAVE;
    // The rank at fault may be about to say what went wrong.
    case WorkerOutcome::LOST_PEERS:
    case WorkerOutcome::FAILED:
      return StoredJob::ABANDON;
    default:
      return StoredJob::KILL;
  }
}

// The first restart is immediate, since most failures do not repeat.
Seconds Backoff(int restarts) {
  return Seconds(restarts <= 1 ? 0 : std::min(10.0, std::exp2(restarts - 4)));
}

}  // namespace

JobRecord* Cluster::FindLive(const WorkerId& id) {
  const auto found = jobs_.find(id.job_id());
  if (found == jobs_.end()) return nullptr;
  JobRecord& record = found->second;
  return record.job().attempt() == id.attempt() && record.IsLive(id.rank())
             ? &record
             : nullptr;
}

void Cluster::Start(const Decisions::Start& start) {
  JobRecord& record = *start.job;
  const DevicePool& pool = nodes_.pools()[start.pool];
  const std::vector<Seat> seats = Place(start);
  record.hosts.clear();
  for (const Seat& seat : seats) record.hosts.push_back(seat.node);
  record.pool = start.pool;
  record.hang_detector = {};
  record.started_at = now_.uptime;
  record.grows_after = record.killed_at = Seconds::max();
  record.stored.clear_attempt();
  record.attempt().set_cause_kind(WorkerOutcome::COMPLETED);
  record.attempt().set_gpu_model(pool.gpu.model());
  gangs_[record.key()] = &record;

  Job& job = record.job();
  job.set_state(Job::RUNNING);
  job.clear_message();
  job.clear_workers();
  job.set_attempt(job.attempt() + 1);
  if (!job.has_start_time()) *job.mutable_start_time() = now_.time;
  std::vector<const v1::Gpu*> gpus;
  for (int rank = 0; rank < start.workers; ++rank) {
    NodeRecord& node = *record.hosts[rank];
    v1::Worker& worker = *job.add_workers();
    worker.set_rank(rank);
    worker.set_node(node.name());
    if (pool.is_gpu())
      worker.set_gpu(
          gpus.emplace_back(nodes_.FreeGpu(node, start.pool, seats[rank].gpu))
              ->uuid());
    nodes_.Occupy(node, KeyOf(record.IdOf(rank)), worker.gpu());
    record.attempt().add_live_ranks(rank);
    record.hang_detector.Add(rank, now_.uptime);
  }
  BeginObserving(record);
  const v1::JobSpec spec = FitAttempt(record.resolved, pool, start.workers);
  const int wanted = record.resources().workers();
  *record.stored.mutable_spec() = spec;
  record.stored.mutable_spec()->mutable_resources()->set_workers(wanted);
  if (start.workers < wanted) {
    job.set_message(fmt::format("It runs on {} of its {} until more are free.",
                                start.workers, Plural(wanted, "worker")));
  }
  Publish(record);
  SendTasks(record, spec, gpus);
}

// The last attempt's GPUs, if all are free. NCCL's sums then keep their order.
std::vector<Cluster::Seat> Cluster::FormerSeats(const Decisions::Start& start) {
  std::vector<Seat> seats;
  if (start.job->job().workers_size() != start.workers) return {};
  for (const v1::Worker& worker : start.job->job().workers()) {
    NodeRecord* node = nodes_.Find(worker.node());
    if (node == nullptr || !node->open() || worker.gpu().empty() ||
        nodes_.FreeGpu(*node, start.pool, worker.gpu()) == nullptr)
      return {};
    seats.push_back({node, worker.gpu()});
  }
  return seats;
}

// Away from the nodes that failed or slowed this job, if the others have room.
// Within that, where it was before.
std::vector<Cluster::Seat> Cluster::Place(const Decisions::Start& start) {
  const auto is_suspect = [&](const NodeRecord* node) {
    return std::ranges::count(start.job->stored.suspect_nodes(), node->name()) >
               0 ||
           std::ranges::count(start.job->stored.avoided_nodes(), node->name()) >
               0;
  };
  std::vector<Seat> former = FormerSeats(start);
  if (!former.empty() && std::ranges::none_of(former, is_suspect, &Seat::node))
    return former;
  std::vector<NodeRecord*> candidates;
  std::vector<int> free;
  std::vector<int> free_if_trusted;
  for (auto& [name, node] : nodes_.records()) {
    for (const NodeRecord::Shelf& shelf : node.shelves) {
      if (shelf.pool != start.pool || shelf.free == 0 || !node.open()) continue;
      candidates.push_back(&node);
      free.push_back(shelf.free);
      free_if_trusted.push_back(is_suspect(&node) ? 0 : shelf.free);
    }
  }
  std::vector<int> chosen = PlaceGang(free_if_trusted, start.workers);
  if (chosen.empty() && !former.empty()) return former;
  if (chosen.empty()) chosen = PlaceGang(free, start.workers);
  std::vector<Seat> seats;
  seats.reserve(chosen.size());
  for (const int index : chosen) seats.push_back({candidates[index]});
  return seats;
}

// A node's ranks are consecutive.
void Cluster::SendTasks(JobRecord& record, const v1::JobSpec& spec,
                        const std::vector<const v1::Gpu*>& gpus) {
  const std::vector<NodeRecord*>& hosts = record.hosts;
  for (int rank = 0, first = 0; rank < std::ssize(hosts); ++rank) {
    if (hosts[rank] != hosts[first]) first = rank;
    internal::TrainTask& task = *NewCommand(*hosts[rank]).mutable_start();
    *task.mutable_id() = record.IdOf(rank);
    *task.mutable_job() = record.resolved;
    *task.mutable_job()->mutable_spec() = spec;
    task.set_first_on_node(rank == first);
    task.set_folder_id(record.stored.folder_id());
    task.mutable_allowed_paths()->Add(policy_.allowed_paths.begin(),
                                      policy_.allowed_paths.end());
    task.set_storage_wait_seconds(1.5 * policy_.hang.count());
    if (gpus.empty()) continue;
    if (rank == 0) {
      for (const v1::Gpu* gpu : gpus) task.add_gang_gpus(gpu->uuid());
    }
    task.mutable_gpus()->set_local_rank(rank - first);
    for (int i = first; i < std::ssize(hosts) && hosts[i] == hosts[rank]; ++i)
      *task.mutable_gpus()->add_gpus() = *gpus[i];
  }
}

void Cluster::OnReport(JobRecord& record,
                       const internal::WorkerReport& report) {
  Job& job = record.job();
  const int rank = report.id().rank();
  actions_.emplace_back(JobChanged{record.id()});
  if (report.has_exited()) {
    record.reaped.push_back(rank);
    OnExit(record, rank, report.exited().kind(), report.exited().message());
  } else if (report.has_started_pid()) {
    job.mutable_workers(rank)->set_pid(report.started_pid());
  } else if (report.has_folder_id()) {
    record.stored.set_folder_id(report.folder_id());
  } else if (report.has_notice() && report.lasting()) {
    NotifyLastingly(record, report.notice());
  } else if (report.has_notice()) {
    Notify(record, report.notice());
  } else if (report.has_late_validation_loss()) {
    // Not as a step, which watchers would count twice.
    job.set_validation_loss(report.late_validation_loss());
    Notify(record, fmt::format("The validation loss of step {} is {:.4f}.",
                               job.step(), job.validation_loss()));
    Publish(record);
  } else if (report.has_checkpoint_step()) {
    OnCheckpoint(record, report.checkpoint_step());
  } else if (report.has_ready()) {
    job.set_step(report.ready().step());
    job.set_total_steps(report.ready().total_steps());
    OnCheckpoint(record, job.step());
    // Growing costs a start, so it must not take most of a job's time.
    record.grows_after =
        now_.uptime +
        std::max(Seconds(2), 3 * (now_.uptime - record.started_at));
    if (job.workers_size() < record.resources().workers()) reschedule_ = true;
    Publish(record);
  } else if (report.has_step()) {
    *job.mutable_workers(rank)->mutable_metrics() = report.step();
    ObserveStep(record, rank, report.step());
    if (rank != 0) return;
    job.set_step(report.step().step());
    *job.mutable_metrics() = report.step();
    if (report.step().has_validation_loss())
      job.set_validation_loss(report.step().validation_loss());
    *NewJobEvent(record).mutable_step() = report.step();
  }
}

void Cluster::OnCheckpoint(JobRecord& record, int step) {
  if (step != record.job().checkpoint_step())
    *record.job().mutable_checkpoint_time() = now_.time;
  record.job().set_checkpoint_step(step);
  if (step <= record.stored.best_checkpoint_step()) return;
  record.stored.set_best_checkpoint_step(step);
  record.stored.clear_restarts_since_checkpoint();
  for (const std::string& name : record.stored.suspect_nodes()) {
    NodeRecord* node = nodes_.Find(name);
    if (std::ranges::count(record.hosts, node) > 0) Acquit(record, *node);
  }
  record.stored.clear_suspect_nodes();
}

void Cluster::OnExit(JobRecord& record, int rank, Kind kind,
                     const std::string& how) {
  auto& live = *record.attempt().mutable_live_ranks();
  live.erase(std::find(live.begin(), live.end(), rank));
  record.hang_detector.Remove(rank);
  record.job().mutable_workers(rank)->set_pid(0);
  actions_.emplace_back(JobChanged{record.id()});
  // Rank 0 completes only once the model is in place.
  if (rank == 0 && kind == WorkerOutcome::COMPLETED)
    record.attempt().set_completed(true);
  NoteCause(record, rank, kind, how);
  if (!live.empty()) Stop(record, ConsequenceOf(kind));
  Settle(record);
}

void Cluster::NoteCause(JobRecord& record, std::optional<int> rank, Kind kind,
                        const std::string& how) {
  StoredJob::Attempt& attempt = record.attempt();
  if (Weight(kind) <= Weight(attempt.cause_kind())) return;
  attempt.set_cause_kind(kind);
  v1::Failure& cause = *attempt.mutable_cause() = {};
  cause.set_attempt(record.job().attempt());
  cause.set_step(record.job().step());
  *cause.mutable_time() = now_.time;
  cause.set_message(how);
  if (rank && Weight(kind) >= Weight(WorkerOutcome::CRASHED) &&
      kind != WorkerOutcome::DISTURBED) {
    const NodeRecord* node = record.hosts[*rank];
    cause.set_rank(*rank);
    cause.set_node(node->name());
    if (kind == WorkerOutcome::CRASHED) {
      cause.set_message(
          fmt::format("Rank {} on {} {}.", *rank, node->name(), how));
    } else if (kind != WorkerOutcome::FAILED || node != record.hosts[0]) {
      cause.set_message(
          fmt::format("Rank {} on {}: {}", *rank, node->name(), how));
    }
  }
  if (attempt.intent() == StoredJob::NONE)
    record.job().set_message(cause.message());
}

void Cluster::StopGracefully(JobRecord& record, Intent intent,
                             const std::string& why) {
  if (intent <= record.attempt().intent()) return;
  record.attempt().set_intent(intent);
  record.job().set_message(why);
  if (intent == StoredJob::REQUEUE) Notify(record, why);
  if (record.job().state() == Job::STOPPING) return Publish(record);
  Stop(record, StoredJob::SAVE);
}

void Cluster::Stop(JobRecord& record, StoredJob::Stop manner) {
  if (manner <= record.attempt().stop()) return;
  record.attempt().set_stop(manner);
  record.job().set_state(Job::STOPPING);
  if (manner >= StoredJob::ABANDON) record.killed_at = now_.uptime;
  Publish(record);
  for (const int rank : record.attempt().live_ranks())
    SendStop(*record.hosts[rank], record.IdOf(rank), manner);
}

void Cluster::SendStop(const NodeRecord& node, const WorkerId& id,
                       StoredJob::Stop manner) {
  using StopWorker = internal::AgentCommand::StopWorker;
  if (manner == StoredJob::NOT_STOPPED || !node.connected) return;
  StopWorker& stop = *NewCommand(node).mutable_stop();
  *stop.mutable_id() = id;
  stop.set_manner(manner == StoredJob::SAVE      ? StopWorker::SAVE
                  : manner == StoredJob::ABANDON ? StopWorker::ABANDON
                                                 : StopWorker::KILL);
}

// A broken gang does not wait for ranks that are out of reach. If they live,
// the output folder shuts them out, and they are killed when their node calls.
void Cluster::Settle(JobRecord& record) {
  const auto& live = record.attempt().live_ranks();
  if (live.empty()) return EndAttempt(record);
  if (record.attempt().stop() < StoredJob::ABANDON) return;
  const auto unreachable = [&](int rank) {
    return !record.hosts[rank]->connected && !record.hosts[rank]->awaited;
  };
  if (!std::ranges::all_of(live, unreachable)) return;
  NoteCause(record, live[0], WorkerOutcome::CRASHED, "was lost with its agent");
  EndAttempt(record);
}

void Cluster::EndAttempt(JobRecord& record) {
  EndObserving(record);
  Job& job = record.job();
  StoredJob::Attempt& attempt = record.attempt();
  for (v1::Worker& worker : *job.mutable_workers()) worker.set_pid(0);
  for (const int rank : std::exchange(record.reaped, {}))
    nodes_.Vacate(*record.hosts[rank], KeyOf(record.IdOf(rank)));
  attempt.clear_live_ranks();
  record.hosts.clear();
  gangs_.erase(record.key());
  reschedule_ = true;
  const Intent intent = attempt.intent();
  attempt.clear_intent();

  if (attempt.completed()) {
    job.set_model_dir(JoinPath(record.stored.spec().output_dir(), "model"));
    return End(record, Job::SUCCEEDED, "");
  }
  const std::string cause = attempt.cause().message();
  const Kind kind = attempt.cause_kind();
  if (kind != WorkerOutcome::STOPPED && kind != WorkerOutcome::INTERRUPTED) {
    if (job.failures_size() == kMaxFailuresKept)
      job.mutable_failures()->DeleteSubrange(0, 1);
    *job.add_failures() = attempt.cause();
    if (kind == WorkerOutcome::FAILED) return End(record, Job::FAILED, cause);
    if (intent <= StoredJob::REQUEUE && !ChargeFailure(record)) return;
  }
  if (intent == StoredJob::CANCEL) return End(record, Job::CANCELLED, cause);
  if (intent == StoredJob::PAUSE) {
    line_.erase(record.key());
    job.set_state(Job::PAUSED);
    job.set_message(cause);
    return Publish(record);
  }
  job.set_state(Job::QUEUED);
  newly_queued_.push_back(record.id());
}

// Ends the job, and returns false, if it may not restart.
bool Cluster::ChargeFailure(JobRecord& record) {
  const v1::Failure& cause = record.attempt().cause();
  NodeRecord* node = nodes_.Find(cause.node());
  const int used = record.stored.restarts_since_checkpoint();
  const bool hopeless =
      record.attempt().cause_kind() == WorkerOutcome::UNABLE &&
      node != nullptr && !HasRoomWithout(record, nodes_, *node);
  if (hopeless || used >= record.resources().max_restarts()) {
    // What fails wherever it goes is no evidence against a node.
    if (record.stored.suspect_nodes_size() > 1) {
      for (const std::string& name : record.stored.suspect_nodes()) {
        if (NodeRecord* suspect = nodes_.Find(name)) Acquit(record, *suspect);
      }
    }
    End(record, Job::FAILED,
        hopeless ? cause.message()
                 : fmt::format("{} It has used its {} (resources.max_restarts) "
                               "without saving a newer checkpoint. Start the "
                               "job again to resume from its last one.",
                               cause.message(), Plural(used, "restart")));
    return false;
  }
  record.stored.set_restarts_since_checkpoint(used + 1);
  record.job().set_restarts(record.job().restarts() + 1);
  ++tally_.restarts;
  record.starts_after = now_.uptime + Backoff(used + 1);
  Notify(record, fmt::format("{} Restarting from the last checkpoint ({} of "
                             "{}).",
                             cause.message(), used + 1,
                             record.resources().max_restarts()));
  if (node == nullptr) return true;
  if (std::ranges::count(record.stored.suspect_nodes(), node->name()) == 0)
    record.stored.add_suspect_nodes(node->name());
  Strike(*node, record);
  return true;
}

void Cluster::CheckGangs() {
  for (auto entry = gangs_.begin(); entry != gangs_.end();) {
    JobRecord& record = *(entry++)->second;  // It may leave the map.
    if (record.attempt().stop() >= StoredJob::ABANDON) {
      // A process that is stuck in the kernel outlasts even SIGKILL.
      if (now_.uptime - record.killed_at > policy_.lease + policy_.hang)
        EndAttempt(record);
    } else if (const auto hang = record.hang_detector.Check(policy_.hang)) {
      NoteCause(record, hang->rank, WorkerOutcome::CRASHED, hang->description);
      Stop(record, StoredJob::KILL);
      Settle(record);
    }
  }
}

}  // namespace lockstep
