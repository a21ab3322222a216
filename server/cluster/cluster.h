#pragma once

#include <string>
#include <utility>
#include <vector>

#include "server/cluster/fair_share.h"
#include "server/cluster/gang_launcher.h"
#include "server/cluster/job_mover.h"
#include "server/cluster/membership.h"

namespace lockstep {

struct StoredCluster {
  std::vector<internal::StoredNode> nodes;
  std::vector<std::pair<internal::StoredJob, v1::ResolvedJob>> jobs;
  std::vector<internal::StoredUser> users;
};

// The coordinator's logic: events in, actions out. It has no I/O, no clock and
// no threads, so tests and simulation drive the real thing. It serves users'
// requests and schedules, and hands the other events to its parts.
class Cluster {
 public:
  // Each node that was present gets a lease from `uptime` in which to call.
  explicit Cluster(Policy policy, StoredCluster state = {},
                   Seconds uptime = {});
  Cluster(const Cluster&) = delete;

  // A request or a Hello may be refused, which changes nothing. Other news of a
  // job, attempt or node that is gone is ignored.
  absl::StatusOr<ClusterActions> Apply(ClusterEvent event, const Moment& now);

  // Pointers are valid until the next Apply.
  absl::StatusOr<const JobRecord*> FindJob(const std::string& id) const;
  const Policy& policy() const { return policy_; }
  const JobTable& jobs() const { return jobs_; }
  const OutputNeeds& output_needs() const { return needs_; }
  const NodeTable& nodes() const { return nodes_; }
  const UsageLedger& ledger() const { return ledger_; }
  // Those that a present node has devices in.
  std::vector<DevicePool> PresentPools() const;
  // Whether the worker's attempt has a gang that is not broken.
  bool IsCurrent(const internal::WorkerId& id) const;
  // Refuses a prerequisite that is unknown, or can no longer succeed.
  absl::Status CheckPrerequisite(const std::string& id) const;
  // All for which Apply would refuse the job, but for a full queue.
  absl::Status CheckSubmission(const event::JobSubmitted& event) const;

  // As the API shows it; a summary lacks the spec, shape and older failures.
  v1::Job Describe(const JobRecord& record) const;
  v1::Job Summarize(const JobRecord& record) const;
  v1::Diagnosis Diagnose(const JobRecord& record) const {
    return observer_.Diagnose(record);
  }

 private:
  absl::Status On(event::JobSubmitted& event);
  absl::Status On(event::JobResolved& event);
  absl::Status On(const event::JobTracked& event);
  absl::Status On(const event::JobRequest& request);
  absl::Status On(const event::MoveRequest& request);
  absl::Status On(const event::DrainRequest& request) {
    return members_.On(request);
  }
  absl::Status On(const event::AgentSaid& event);
  absl::Status On(const event::AgentDisconnected& event) {
    return members_.On(event);
  }
  absl::Status On(const event::Tick& tick);
  void Admit(JobRecord& record, const std::vector<std::string>& notices);
  absl::Status Cancel(JobRecord& record);
  void Pause(JobRecord& record);
  void Resume(JobRecord& record);
  void DecideDevices();
  void Schedule();
  std::string ExplainQueued(const JobRecord& record) const;

  const Policy policy_;
  Transition transition_;
  NodeTable nodes_;
  JobTable jobs_{transition_};
  OutputNeeds needs_{jobs_, transition_};
  UsageLedger ledger_;
  FairShare fair_share_{policy_, ledger_};
  Quarantine quarantine_{nodes_, transition_};
  JobObserver observer_{policy_, nodes_, ledger_, transition_};
  GangLauncher launcher_{policy_, nodes_, needs_, transition_};
  GangSupervisor gangs_{policy_,   nodes_,      jobs_,
                        observer_, quarantine_, transition_};
  Membership members_{policy_, nodes_, jobs_, gangs_, quarantine_, transition_};
  JobMover mover_{policy_, nodes_, observer_, gangs_};
  std::vector<Capacity> capacity_;
  Seconds reconsider_at_ = Seconds::max();
  bool awaiting_nodes_ = false;
  bool devices_undecided_ = true;  // Some job may still say `auto`.
};

}  // namespace lockstep
