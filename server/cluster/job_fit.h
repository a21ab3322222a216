// Which devices a job can use, and how it is tuned for them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "fit/hardware.h"
#include "lockstep/internal/cluster_state.pb.h"
#include "server/cluster/node_table.h"

namespace lockstep {

Hardware HardwareOf(const DevicePool& pool);

// The job's spec for an attempt with so many workers. The same pool and number
// give the same spec, and so the same bits, until the job runs out of memory.
v1::JobSpec FitAttempt(const v1::ResolvedJob& job,
                       const internal::StoredJob& stored,
                       const DevicePool& pool, int workers);

// After such an attempt ran out of GPU memory: has later ones take less, and
// describes their layout. None if the keys that the job left open allow no
// smaller one.
std::optional<std::string> ShrinkLayout(const v1::ResolvedJob& job,
                                        internal::StoredJob& stored,
                                        const DevicePool& pool, int workers);

// The workers that the job would settle for, memory aside.
int LeastWorkers(const v1::JobSpec& spec);

// An attempt's workers are a multiple of this: the degree of context
// parallelism, if the job names one. The plan's own divides any number.
int WorkerMultiple(const v1::ResolvedJob& job);

struct PoolFit {
  int revision = 0;  // The pool's, or 0 if this is not worked out.
  // The fewest workers that it accepts and fits on; 0 if it does not fit.
  int least_workers = 0;
  std::string advice;
};

PoolFit FitPool(const v1::ResolvedJob& job, const DevicePool& pool);

// The spec that a new job is shown with, given the pools that have devices. If
// there are any, its device is decided.
// Errors: FAILED_PRECONDITION if there are pools of its kind, and it fits none.
absl::StatusOr<v1::JobSpec> FitNewJob(const v1::ResolvedJob& job,
                                      const std::vector<DevicePool>& pools);

}  // namespace lockstep
