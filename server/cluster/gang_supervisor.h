#pragma once

#include <optional>
#include <string>

#include "server/cluster/job_observer.h"
#include "server/cluster/job_table.h"
#include "server/cluster/quarantine.h"

namespace lockstep {

// A gang once it has started: it reports, stops, and is judged.
// Ownership: borrows all that it is given.
class GangSupervisor {
 public:
  using Intent = internal::StoredJob::Intent;
  using Kind = internal::WorkerOutcome::Kind;

  GangSupervisor(const Policy& policy, NodeTable& nodes, JobTable& jobs,
                 JobObserver& observer, Quarantine& quarantine,
                 Transition& transition)
      : policy_(policy),
        nodes_(nodes),
        jobs_(jobs),
        observer_(observer),
        quarantine_(quarantine),
        transition_(transition) {}

  // A gang that has just started.
  void Supervise(JobRecord& record);
  // One that the last coordinator left running.
  void Inherit(JobRecord& record);

  void OnReport(JobRecord& record, const internal::WorkerReport& report);
  void OnExit(JobRecord& record, int rank, Kind kind, const std::string& how);
  void StopGracefully(JobRecord& record, Intent intent, const std::string& why);
  void SendStop(const NodeRecord& node, const internal::WorkerId& id,
                internal::StoredJob::Stop manner);
  // Ends the attempt, if there is no rank left to wait for.
  void Settle(JobRecord& record);
  // For hangs, an edit of the policy, and jobs that have run too long.
  void CheckGangs();

 private:
  void LimitHours(JobRecord& record) const;
  void OnSized(JobRecord& record, v1::JobSpec sized);
  void OnIdle(JobRecord& record);
  void OnCheckpoint(JobRecord& record, int step);
  void NoteCause(JobRecord& record, std::optional<int> rank, Kind kind,
                 const std::string& how);
  void Stop(JobRecord& record, internal::StoredJob::Stop manner);
  void EndAttempt(JobRecord& record);
  bool TakeSmallerLayout(JobRecord& record);
  bool ChargeFailure(JobRecord& record);
  void CheckRunningTime(JobRecord& record);

  const Policy& policy_;
  NodeTable& nodes_;
  JobTable& jobs_;
  JobObserver& observer_;
  Quarantine& quarantine_;
  Transition& transition_;
  int64_t policy_edits_seen_ = 0;
};

}  // namespace lockstep
