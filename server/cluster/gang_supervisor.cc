#include "server/cluster/gang_supervisor.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "base/file.h"
#include "base/units.h"
#include "output/exports.h"
#include "proto/step_size.h"
#include "server/cluster/scheduler.h"

namespace lockstep {
namespace {

using internal::StoredJob;
using internal::WorkerId;
using internal::WorkerOutcome;
using v1::Job;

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

void GangSupervisor::LimitHours(JobRecord& record) const {
  const double none = std::numeric_limits<double>::infinity();
  const internal::UserLimits limits = policy_.LimitsOf(record.stored);
  record.max_hours = std::min(
      record.resources().has_max_hours() ? record.resources().max_hours()
                                         : none,
      limits.has_max_hours() ? limits.max_hours() : none);
}

void GangSupervisor::Supervise(JobRecord& record) {
  LimitHours(record);
  jobs_.gangs()[record.key()] = &record;
  observer_.BeginObserving(record);
}

void GangSupervisor::Inherit(JobRecord& record) {
  const Seconds uptime = transition_.uptime();
  record.started_at = record.grows_after = uptime;
  Supervise(record);
  if (record.attempt().stop() >= StoredJob::ABANDON) record.killed_at = uptime;
  for (const v1::Worker& worker : record.job().workers()) {
    NodeRecord& node = nodes_.records()[worker.node()];
    record.hosts.push_back(&node);
    if (!record.IsLive(worker.rank())) continue;
    nodes_.Occupy(node, KeyOf(record.IdOf(worker.rank())), worker.gpu());
    record.hang_detector.Add(worker.rank(), uptime);
  }
}

void GangSupervisor::OnReport(JobRecord& record,
                              const internal::WorkerReport& report) {
  Job& job = record.job();
  const int rank = report.id().rank();
  transition_.Add(action::JobChanged{record.id()});
  if (report.has_exited()) {
    record.reaped.push_back(rank);
    if (report.exited().out_of_memory())
      record.attempt().set_out_of_memory(true);
    OnExit(record, rank, report.exited().kind(), report.exited().message());
  } else if (report.has_started_pid()) {
    job.mutable_workers(rank)->set_pid(report.started_pid());
  } else if (report.has_sized_spec()) {
    OnSized(record, report.sized_spec());
  } else if (report.has_folder_id()) {
    record.stored.set_folder_id(report.folder_id());
  } else if (report.has_notice() && report.lasting()) {
    transition_.NotifyLastingly(record, report.notice());
  } else if (report.has_notice()) {
    transition_.Notify(record, report.notice());
  } else if (report.has_late_validation_loss()) {
    // Not as a step, which watchers would count twice.
    job.set_validation_loss(report.late_validation_loss());
    job.clear_last_validated();
    transition_.Notify(record,
                       fmt::format("The validation loss of step {} is {:.4f}.",
                                   job.step(), job.validation_loss()));
    transition_.Publish(record);
  } else if (report.has_best()) {
    job.set_best_step(report.best().step());
    job.set_best_validation_loss(report.best().loss());
    if (job.best_step() == 0) job.clear_best_validation_loss();
  } else if (report.has_idle()) {
    OnIdle(record);
  } else if (report.has_checkpoint_step()) {
    OnCheckpoint(record, report.checkpoint_step());
  } else if (report.has_ready()) {
    job.set_step(report.ready().step());
    job.set_total_steps(report.ready().total_steps());
    OnCheckpoint(record, job.step());
    // Growing costs a start, so it must not take most of a job's time.
    record.grows_after =
        transition_.uptime() +
        std::max(Seconds(2), 3 * (transition_.uptime() - record.started_at));
    if (job.workers_size() < record.resources().workers())
      transition_.Reschedule();
    transition_.Publish(record);
  } else if (report.has_step()) {
    *job.mutable_workers(rank)->mutable_metrics() = report.step();
    observer_.ObserveStep(record, rank, report.step());
    if (rank != 0) return;
    job.set_step(report.step().step());
    *job.mutable_metrics() = report.step();
    if (report.step().has_validation_loss()) {
      job.set_validation_loss(report.step().validation_loss());
      *job.mutable_last_validated() = report.step();
    }
    *transition_.NewJobEvent(record).mutable_step() = report.step();
  }
}

void GangSupervisor::OnSized(JobRecord& record, v1::JobSpec sized) {
  SettleSize(sized, record.resolved);
  record.fits.clear();
  // An elastic attempt may have fewer workers than the job wants.
  *sized.mutable_resources() = record.resources();
  *record.stored.mutable_spec() = std::move(sized);
  transition_.Add(action::InputsChanged{record.id()});
}

void GangSupervisor::OnIdle(JobRecord& record) {
  if (record.job().state() != Job::RUNNING) return;
  record.job().set_idle(true);
  StopGracefully(
      record, StoredJob::PAUSE,
      fmt::format(
          "It has had no step for {} (training.policy.idle_minutes), "
          "so it frees its devices until the next.",
          FormatSeconds(
              60 * record.stored.spec().training().policy().idle_minutes())));
}

void GangSupervisor::OnCheckpoint(JobRecord& record, int step) {
  if (step != record.job().checkpoint_step())
    *record.job().mutable_checkpoint_time() = transition_.time();
  record.job().set_checkpoint_step(step);
  if (step <= record.stored.best_checkpoint_step()) return;
  record.stored.set_best_checkpoint_step(step);
  record.stored.clear_restarts_since_checkpoint();
  for (const std::string& name : record.stored.suspect_nodes()) {
    NodeRecord* node = nodes_.Find(name);
    if (std::ranges::count(record.hosts, node) > 0)
      quarantine_.Acquit(record, *node);
  }
  record.stored.clear_suspect_nodes();
}

void GangSupervisor::OnExit(JobRecord& record, int rank, Kind kind,
                            const std::string& how) {
  auto& live = *record.attempt().mutable_live_ranks();
  live.erase(std::find(live.begin(), live.end(), rank));
  record.hang_detector.Remove(rank);
  record.job().mutable_workers(rank)->set_pid(0);
  transition_.Add(action::JobChanged{record.id()});
  // Rank 0 completes only once the model is in place.
  if (rank == 0 && kind == WorkerOutcome::COMPLETED)
    record.attempt().set_completed(true);
  NoteCause(record, rank, kind, how);
  if (!live.empty()) Stop(record, ConsequenceOf(kind));
  Settle(record);
}

void GangSupervisor::NoteCause(JobRecord& record, std::optional<int> rank,
                               Kind kind, const std::string& how) {
  StoredJob::Attempt& attempt = record.attempt();
  if (Weight(kind) <= Weight(attempt.cause_kind())) return;
  attempt.set_cause_kind(kind);
  v1::Failure& cause = *attempt.mutable_cause() = {};
  cause.set_attempt(record.job().attempt());
  cause.set_step(record.job().step());
  *cause.mutable_time() = transition_.time();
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

void GangSupervisor::StopGracefully(JobRecord& record, Intent intent,
                                    const std::string& why) {
  if (intent <= record.attempt().intent()) return;
  record.attempt().set_intent(intent);
  record.job().set_message(why);
  if (intent == StoredJob::REQUEUE) transition_.Notify(record, why);
  if (record.job().state() == Job::STOPPING) return transition_.Publish(record);
  Stop(record, StoredJob::SAVE);
}

void GangSupervisor::Stop(JobRecord& record, StoredJob::Stop manner) {
  if (manner <= record.attempt().stop()) return;
  record.attempt().set_stop(manner);
  record.job().set_state(Job::STOPPING);
  if (manner >= StoredJob::ABANDON) record.killed_at = transition_.uptime();
  transition_.Publish(record);
  for (const int rank : record.attempt().live_ranks())
    SendStop(*record.hosts[rank], record.IdOf(rank), manner);
}

void GangSupervisor::SendStop(const NodeRecord& node, const WorkerId& id,
                              StoredJob::Stop manner) {
  using StopWorker = internal::AgentCommand::StopWorker;
  if (manner == StoredJob::NOT_STOPPED || !node.connected) return;
  StopWorker& stop = *transition_.NewCommand(node).mutable_stop();
  *stop.mutable_id() = id;
  stop.set_manner(manner == StoredJob::SAVE      ? StopWorker::SAVE
                  : manner == StoredJob::ABANDON ? StopWorker::ABANDON
                                                 : StopWorker::KILL);
}

// A broken gang does not wait for ranks that are out of reach. If they live,
// the output folder shuts them out, and they are killed when their node calls.
void GangSupervisor::Settle(JobRecord& record) {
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

void GangSupervisor::EndAttempt(JobRecord& record) {
  observer_.EndObserving(record);
  Job& job = record.job();
  StoredJob::Attempt& attempt = record.attempt();
  for (v1::Worker& worker : *job.mutable_workers()) worker.set_pid(0);
  for (const int rank : std::exchange(record.reaped, {}))
    nodes_.Vacate(*record.hosts[rank], KeyOf(record.IdOf(rank)));
  attempt.clear_live_ranks();
  record.hosts.clear();
  jobs_.gangs().erase(record.key());
  transition_.Reschedule();
  const Intent intent = attempt.intent();
  attempt.clear_intent();

  if (attempt.completed()) {
    job.set_model_dir(ResultPath(record.stored.spec()));
    return jobs_.End(record, Job::SUCCEEDED, "");
  }
  const std::string cause = attempt.cause().message();
  const Kind kind = attempt.cause_kind();
  if (kind != WorkerOutcome::STOPPED && kind != WorkerOutcome::INTERRUPTED) {
    if (job.failures_size() == kMaxFailuresKept)
      job.mutable_failures()->DeleteSubrange(0, 1);
    *job.add_failures() = attempt.cause();
    if (kind == WorkerOutcome::FAILED && !TakeSmallerLayout(record))
      return jobs_.End(record, Job::FAILED, cause);
    if (intent <= StoredJob::REQUEUE && !ChargeFailure(record)) return;
  }
  if (intent == StoredJob::CANCEL)
    return jobs_.End(
        record, Job::CANCELLED,
        attempt.out_of_time() ? job.message() + " " + cause : cause);
  if (intent == StoredJob::PAUSE)
    return jobs_.Pause(record, job.idle() ? job.message() : cause);
  if (attempt.preempted()) record.share = {};
  jobs_.Enqueue(record, /*keeps_place=*/true);
}

// Returns false unless the attempt ran out of GPU memory, and can take less.
bool GangSupervisor::TakeSmallerLayout(JobRecord& record) {
  if (!record.attempt().out_of_memory() ||
      record.stored.restarts_since_checkpoint() >=
          record.resources().max_restarts())
    return false;
  const std::optional<std::string> notice =
      ShrinkLayout(record.resolved, record.stored, nodes_.pools()[record.pool],
                   record.job().workers_size());
  if (notice) transition_.NotifyLastingly(record, *notice);
  return notice.has_value();
}

// Ends the job, and returns false, if it may not restart.
bool GangSupervisor::ChargeFailure(JobRecord& record) {
  const v1::Failure& cause = record.attempt().cause();
  NodeRecord* node = nodes_.Find(cause.node());
  const int used = record.stored.restarts_since_checkpoint();
  const bool failed_for_good =
      record.attempt().cause_kind() == WorkerOutcome::UNABLE &&
      node != nullptr && !HasRoomWithout(record, nodes_, *node);
  if (failed_for_good || used >= record.resources().max_restarts()) {
    // What fails wherever it goes is no evidence against a node.
    if (record.stored.suspect_nodes_size() > 1) {
      for (const std::string& name : record.stored.suspect_nodes()) {
        if (NodeRecord* suspect = nodes_.Find(name))
          quarantine_.Acquit(record, *suspect);
      }
    }
    jobs_.End(
        record, Job::FAILED,
        failed_for_good
            ? cause.message()
            : fmt::format("{} It has used its {} (resources.max_restarts) "
                          "without saving a newer checkpoint. Start the "
                          "job again to resume from its last one.",
                          cause.message(), Plural(used, "restart")));
    return false;
  }
  record.stored.set_restarts_since_checkpoint(used + 1);
  record.job().set_restarts(record.job().restarts() + 1);
  ++jobs_.tally().restarts;
  record.starts_after = transition_.uptime() + Backoff(used + 1);
  transition_.Notify(
      record, fmt::format("{} Restarting from the last checkpoint ({} of "
                          "{}).",
                          cause.message(), used + 1,
                          record.resources().max_restarts()));
  // A layout that is too large is no fault of its node.
  if (node == nullptr || record.attempt().cause_kind() == WorkerOutcome::FAILED)
    return true;
  if (std::ranges::count(record.stored.suspect_nodes(), node->name()) == 0)
    record.stored.add_suspect_nodes(node->name());
  quarantine_.Strike(*node, record);
  return true;
}

void GangSupervisor::CheckGangs() {
  const int64_t edits = policy_.users ? policy_.users->edits() : 0;
  if (std::exchange(policy_edits_seen_, edits) != edits) {
    for (const auto& [key, record] : jobs_.gangs()) LimitHours(*record);
    transition_.Reschedule();
  }
  for (auto entry = jobs_.gangs().begin(); entry != jobs_.gangs().end();) {
    JobRecord& record = *(entry++)->second;  // It may leave the map.
    if (record.attempt().stop() >= StoredJob::ABANDON) {
      // A process that is stuck in the kernel outlasts even SIGKILL.
      if (transition_.uptime() - record.killed_at >
          policy_.lease + policy_.hang)
        EndAttempt(record);
    } else if (const auto hang = record.hang_detector.Check(policy_.hang)) {
      NoteCause(record, hang->rank, WorkerOutcome::CRASHED, hang->description);
      Stop(record, StoredJob::KILL);
      Settle(record);
    } else {
      CheckRunningTime(record);
    }
  }
}

void GangSupervisor::CheckRunningTime(JobRecord& record) {
  constexpr double kSecondsBetweenCharges = 10;
  const double uncounted = record.meter.UncountedSeconds(transition_.uptime());
  const double hours =
      (record.job().usage().running_seconds() + uncounted) / 3600;
  if (uncounted > kSecondsBetweenCharges) observer_.ObserveTime(record);
  if (hours < record.max_hours ||
      record.attempt().intent() == StoredJob::CANCEL)
    return;
  const std::string why = fmt::format(
      "It has run for its limit of {:g} hours ({}).", record.max_hours,
      record.max_hours == record.resources().max_hours()
          ? "resources.max_hours"
          : "the cluster's policy");
  transition_.NotifyLastingly(record, why);
  record.attempt().set_out_of_time(true);
  StopGracefully(record, StoredJob::CANCEL, why);
}

}  // namespace lockstep
