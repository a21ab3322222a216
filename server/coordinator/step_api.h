#pragma once

#include <atomic>
#include <functional>

#include "server/access/access.h"
#include "server/coordinator/coordinator.h"

namespace lockstep {

// StepJob, as lockstep.v1.JobService describes it. The job's output folder says
// which steps are taken, so a call needs nothing that a restart could lose.
// Ownership: borrows the coordinator.
// Threading: any thread may call StepJob.
class StepApi {
 public:
  struct Call {
    // False after the caller's last message.
    std::function<bool(v1::StepJobRequest&)> read;
    std::function<bool()> cancelled;
  };

  explicit StepApi(Coordinator& coordinator) : coordinator_(coordinator) {}

  absl::StatusOr<v1::StepMetrics> StepJob(const Caller& caller,
                                          const Call& call);

 private:
  Coordinator& coordinator_;
  std::atomic<int64_t> held_bytes_ = 0;  // By all the calls that are open.
};

}  // namespace lockstep
