#pragma once

#include "server/cluster/usage_ledger.h"

namespace lockstep {

// Follows how fast a job's gang goes, and what it takes.
// Ownership: borrows all that it is given.
class JobObserver {
 public:
  JobObserver(const Policy& policy, const NodeTable& nodes, UsageLedger& ledger,
              const Transition& transition)
      : policy_(policy),
        nodes_(nodes),
        ledger_(ledger),
        transition_(transition) {}

  void BeginObserving(JobRecord& record) const;
  void ObserveStep(JobRecord& record, int rank, const v1::StepMetrics& step);
  static void ObserveNode(JobRecord& record, int rank,
                          const internal::Telemetry& telemetry);
  // For a gang that holds its devices without reporting steps.
  void ObserveTime(JobRecord& record);
  void EndObserving(JobRecord& record);

  v1::Diagnosis Diagnose(const JobRecord& record) const;

 private:
  const Policy& policy_;
  const NodeTable& nodes_;
  UsageLedger& ledger_;
  const Transition& transition_;
};

}  // namespace lockstep
