// Who runs. Jobs are served in the order of the line, and one may take devices
// from any that is behind it. So a job that is further back may use whatever is
// idle, yet can never delay one that is ahead by more than a step and a save.
#pragma once

#include <string>
#include <vector>

#include "server/cluster/job_record.h"

namespace lockstep {

// One pool's devices on the nodes that are open.
struct Capacity {
  int total = 0;
  int free = 0;
};

std::vector<Capacity> CountCapacity(const NodeTable& nodes);

struct Decisions {
  struct Start {
    JobRecord* job;
    int pool;
    int workers;
  };
  struct Preemption {
    JobRecord* victim;
    const JobRecord* for_job;
  };

  std::vector<Start> starts;
  std::vector<Preemption> preemptions;
  // Elastic jobs that should stop, to start again on more workers.
  std::vector<JobRecord*> growths;
  // Time alone changes nothing before this.
  Seconds reconsider_at = Seconds::max();
};

// Of the jobs, it changes only `fits` and `awaits_room`.
Decisions Decide(const ServingOrder& line, const NodeTable& nodes,
                 const std::vector<Capacity>& capacity, Seconds now);

// Whether the open nodes, but for `excluded`, would hold the job if they were
// idle.
bool HasRoomWithout(const JobRecord& job, const NodeTable& nodes,
                    const NodeRecord& excluded);

// Why a queued job waits, for its owner.
std::string ExplainWait(const JobRecord& job, const NodeTable& nodes,
                        const std::vector<Capacity>& capacity, Seconds now);

}  // namespace lockstep
