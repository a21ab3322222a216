#pragma once

#include "server/cluster/transition.h"

namespace lockstep {

// Takes a node out of service once it has been the first to fail in several
// attempts.
// Ownership: borrows the nodes and the transition.
class Quarantine {
 public:
  Quarantine(const NodeTable& nodes, Transition& transition)
      : nodes_(nodes), transition_(transition) {}

  void Strike(NodeRecord& node, const JobRecord& record);
  // Withdraws the strikes that this job gave it.
  void Acquit(const JobRecord& record, NodeRecord& node);
  void ExpireStrikes(NodeRecord& node);
  static void Lift(NodeRecord& node);

 private:
  template <typename Predicate>
  void WithdrawStrikes(NodeRecord& node, const Predicate& withdrawn);

  const NodeTable& nodes_;
  Transition& transition_;
};

}  // namespace lockstep
