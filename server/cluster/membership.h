#pragma once

#include <string>
#include <vector>

#include "server/cluster/gang_supervisor.h"

namespace lockstep {

// Nodes join, report, fail and leave.
// Ownership: borrows all that it is given.
class Membership {
 public:
  Membership(const Policy& policy, NodeTable& nodes, JobTable& jobs,
             GangSupervisor& gangs, Quarantine& quarantine,
             Transition& transition)
      : policy_(policy),
        nodes_(nodes),
        jobs_(jobs),
        gangs_(gangs),
        quarantine_(quarantine),
        transition_(transition) {}

  absl::Status On(const event::DrainRequest& request);
  absl::Status On(const event::AgentSaid& event);
  absl::Status On(const event::AgentDisconnected& event);
  // For leases that have ended, and revoked agents whose jobs have saved.
  void CheckNodes();

 private:
  absl::Status OnHello(const internal::AgentMessage::Hello& hello);
  absl::Status CheckHello(const internal::AgentMessage::Hello& hello);
  void Adopt(NodeRecord& node, const internal::AgentMessage::Hello& hello);
  void OnHeartbeat(NodeRecord& node,
                   const internal::AgentMessage::Heartbeat& heartbeat);
  void Evacuate(const NodeRecord& node, const std::string& why);
  void Lose(NodeRecord& node, const std::string& how);
  std::vector<internal::WorkerId> LiveWorkersOn(const NodeRecord& node);

  const Policy& policy_;
  NodeTable& nodes_;
  JobTable& jobs_;
  GangSupervisor& gangs_;
  Quarantine& quarantine_;
  Transition& transition_;
};

}  // namespace lockstep
