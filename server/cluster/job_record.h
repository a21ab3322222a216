#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "server/cluster/hang_detector.h"
#include "server/cluster/job_fit.h"
#include "server/cluster/usage_meter.h"
#include "server/diagnosis/observations.h"

namespace lockstep {

// A job's place in line: higher priority first, and then earlier arrival.
using QueueKey = std::pair<int64_t, int64_t>;

// All that the coordinator knows of a job.
struct JobRecord {
  v1::Job& job() { return *stored.mutable_job(); }
  const v1::Job& job() const { return stored.job(); }
  const std::string& id() const { return job().id(); }
  internal::StoredJob::Attempt& attempt() { return *stored.mutable_attempt(); }
  const v1::ResourcesSpec& resources() const {
    return stored.spec().resources();
  }
  QueueKey key() const {
    return {-int64_t{resources().priority()}, stored.arrived()};
  }
  // It waits for another job, or for its model to be read after that.
  bool is_deferred() const {
    return stored.prerequisite() != internal::StoredJob::RESOLVED;
  }
  // Without its notices and older failures.
  v1::Job Summary() const {
    v1::Job summary = job();
    summary.clear_notices();
    summary.mutable_failures()->DeleteSubrange(
        0, std::max(0, summary.failures_size() - 1));
    return summary;
  }
  bool has_gang() const { return !hosts.empty(); }
  bool IsLive(int rank) const {
    return std::ranges::binary_search(stored.attempt().live_ranks(), rank);
  }
  internal::WorkerId IdOf(int rank) const {
    internal::WorkerId worker;
    worker.set_job_id(id());
    worker.set_attempt(job().attempt());
    worker.set_rank(rank);
    return worker;
  }

  internal::StoredJob stored;
  // As it was submitted, with the tuning that it left open still open.
  v1::ResolvedJob resolved;

  // The rest is not stored.
  std::vector<PoolFit> fits;  // By pool, as far as they were needed.
  std::string hub_problem;    // Why it could not be resolved yet.
  Seconds starts_after{};
  bool awaits_room = false;  // Stopping jobs will leave it enough.
  // FairShare's, as of the last time that it ordered the line.
  struct Share {
    int place = 0;
    bool beyond_quota = false;
    int quota_in_use = 0;       // By its owner's jobs that come before it.
    bool is_overtaken = false;  // By a later job, whose owner has used less.
    // What stands in for its owner's usage once it has started.
    std::optional<double> standing;
  } share;
  // While it has a gang.
  std::vector<NodeRecord*> hosts;  // By rank.
  // Ranks whose processes are known to be gone. One that was only given up
  // holds its device until its node says that too.
  std::vector<int> reaped;
  int pool = 0;
  HangDetector hang_detector;
  Seconds started_at{};
  Seconds grows_after = Seconds::max();
  Seconds killed_at = Seconds::max();
  double max_hours = 0;
  Observations observations;
  UsageMeter meter;
  std::vector<std::string> slow_nodes;
  Seconds slow_since{};
  bool moving = false;
};

// The jobs that are queued or have a gang.
using JobLine = std::map<QueueKey, JobRecord*>;
// The same jobs, in the order in which they are served.
using ServingOrder = std::vector<JobRecord*>;

}  // namespace lockstep
