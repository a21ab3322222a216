#pragma once

#include <set>
#include <string>
#include <vector>

#include "server/cluster/gang_supervisor.h"

namespace lockstep {

// Moves a job off the nodes that slow it.
// Ownership: borrows all that it is given.
class JobMover {
 public:
  JobMover(const Policy& policy, NodeTable& nodes, const JobObserver& observer,
           GangSupervisor& gangs)
      : policy_(policy), nodes_(nodes), observer_(observer), gangs_(gangs) {}

  // With no `node`, off those that are to blame.
  absl::Status MoveOff(JobRecord& record, const std::string& node);
  // Moves those that have been held back for as long as the policy allows.
  void CheckStragglers(const JobLine& running, Seconds uptime);

 private:
  absl::Status Move(JobRecord& record, const std::vector<std::string>& from,
                    std::set<std::string> avoided);

  const Policy& policy_;
  NodeTable& nodes_;
  const JobObserver& observer_;
  GangSupervisor& gangs_;
  Seconds next_straggler_check_{};
};

}  // namespace lockstep
