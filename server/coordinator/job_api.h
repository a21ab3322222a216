#pragma once

#include <functional>
#include <string>
#include <vector>

#include "server/access/access.h"
#include "server/coordinator/coordinator.h"
#include "server/monitor/metric_set.h"

namespace lockstep {

// What users ask about jobs that exist, and about the cluster. A caller's role
// has been checked; whether the job is theirs is checked here.
// Ownership: borrows the coordinator.
// Threading: any thread may call any method.
class JobApi {
 public:
  struct Overview {
    std::vector<v1::Job> jobs;
    size_t total = 0;
  };

  explicit JobApi(Coordinator& coordinator) : coordinator_(coordinator) {}

  // As lockstep.v1.JobService describes them.
  absl::StatusOr<v1::Job> GetJob(const std::string& id) const;
  absl::StatusOr<v1::ListJobsResponse> ListJobs(
      const v1::ListJobsRequest& request) const;
  absl::StatusOr<v1::ListNodesResponse> ListNodes(bool show_absent) const;
  absl::StatusOr<v1::ListUsageResponse> ListUsage() const;
  absl::StatusOr<v1::Diagnosis> DiagnoseJob(const std::string& id) const;
  // A deleted job is returned empty.
  absl::StatusOr<v1::Job> ChangeJob(const Caller& caller,
                                    const event::JobRequest& request) const;
  absl::StatusOr<v1::Job> MoveJob(const Caller& caller,
                                  const event::MoveRequest& request) const;
  absl::StatusOr<v1::Node> DrainNode(const Caller& caller,
                                     const event::DrainRequest& request) const;
  // Waits for the steps, and asks `cancelled` now and then.
  absl::StatusOr<JobTrace> TraceJob(
      const Caller& caller, const v1::TraceJobRequest& request,
      const std::function<bool()>& cancelled) const;

  // Summaries of the jobs that have workers, and then of the newest others.
  absl::StatusOr<Overview> Survey(size_t most) const;
  void Collect(MetricSet& metrics) const;

 private:
  absl::StatusOr<v1::Job> ChangeOwnJob(const Caller& caller,
                                       const std::string& id,
                                       const std::string& verb,
                                       const ClusterEvent& event) const;

  Coordinator& coordinator_;
};

}  // namespace lockstep
