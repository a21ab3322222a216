#pragma once

#include <string>

#include "server/cluster/scheduler.h"
#include "server/cluster/usage_ledger.h"

namespace lockstep {

// Orders the line among users: work within a quota, then priority, then whoever
// has used least. Without a UserPolicy it leaves the line as it is.
//
// Usage keeps changing, so running jobs must not be ordered by it, or two users
// would preempt each other for ever. A job that started in its turn stays ahead
// of all that wait. One that passed a waiting job keeps the usage that its
// owner had then.
// Ownership: borrows the policy and the ledger.
class FairShare {
 public:
  FairShare(const Policy& policy, const UsageLedger& ledger)
      : policy_(policy), ledger_(ledger) {}

  ServingOrder Order(const JobLine& line) const;
  // Once the decisions on that order have been carried out.
  void NoteServed(const ServingOrder& order,
                  const std::vector<Capacity>& capacity) const;

  // The rule that holds a queued job back, or "".
  std::string ExplainWait(const JobRecord& job) const;

 private:
  void ApplyQuotas(ServingOrder order) const;

  const Policy& policy_;
  const UsageLedger& ledger_;
};

}  // namespace lockstep
