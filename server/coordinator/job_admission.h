#pragma once

#include <functional>
#include <string>
#include <vector>

#include "server/access/access.h"
#include "server/coordinator/branch_holds.h"
#include "server/coordinator/coordinator.h"
#include "server/coordinator/deferred_resolver.h"

namespace lockstep {

// Takes new jobs: checks them, reads their models and queues them. One that is
// to follow another is read only once that has succeeded.
// Ownership: borrows the coordinator, which must be closed before this ends.
// Threading: any thread may call any method.
class JobAdmission {
 public:
  JobAdmission(Coordinator& coordinator, Policy policy);

  absl::StatusOr<v1::Job> CreateJob(const Caller& caller,
                                    const v1::CreateJobRequest& request);
  // Queues nothing if `abandoned` turns true while the jobs are being checked.
  absl::StatusOr<v1::Sweep> CreateSweep(const Caller& caller,
                                        const v1::CreateSweepRequest& request,
                                        const std::function<bool()>& abandoned);

 private:
  struct Submission;

  // These four read files, and may ask the Hub.
  absl::StatusOr<Submission> Prepare(const Caller& caller,
                                     const v1::CreateJobRequest& request,
                                     bool checks_folder);
  absl::StatusOr<event::JobResolved> Resolve(
      const v1::JobSpec& spec, const AllowedPaths& allowed,
      int defaults_version, const std::function<bool()>& cancelled);
  absl::StatusOr<event::JobResolved> ResolveInAdvance(
      const v1::JobSpec& spec, const AllowedPaths& allowed);
  absl::StatusOr<event::JobResolved> ResolveDeferred(
      const std::string& id, const std::function<bool()>& cancelled);

  // Queues all of them or none, and returns their jobs in order.
  absl::StatusOr<std::vector<v1::Job>> Queue(
      const Caller& caller, std::vector<Submission> submissions,
      bool validate_only);

  Coordinator& coordinator_;
  const Policy policy_;
  const std::function<bool()> is_closed_;
  BranchHolds branch_holds_;
  DeferredResolver resolver_;
};

}  // namespace lockstep
