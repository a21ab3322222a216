#include "server/cluster/scheduler.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "base/units.h"

namespace lockstep {
namespace {

bool WantsGpus(const JobRecord& job) {
  return job.resources().device() == v1::ResourcesSpec::DEVICE_CUDA;
}

// Null if it is not worked out for the pool as it is now.
const PoolFit* KnownFit(const JobRecord& job, const NodeTable& nodes,
                        int pool) {
  return pool < std::ssize(job.fits) &&
                 job.fits[pool].revision == nodes.pools()[pool].revision
             ? &job.fits[pool]
             : nullptr;
}

// The devices that another job could have once this gang has ended.
int Reusable(const JobRecord& job) {
  return static_cast<int>(std::ranges::count_if(job.hosts, &NodeRecord::open));
}

// How many of so many devices the job would take.
int Usable(const JobRecord& job, int devices) {
  const int multiple = WorkerMultiple(job.resolved);
  return std::min(devices, job.resources().workers()) / multiple * multiple;
}

// One walk down the line, in which each job takes its share of what the jobs
// ahead of it have left.
class SchedulingPass {
 public:
  SchedulingPass(const ServingOrder& line, const NodeTable& nodes,
                 const std::vector<Capacity>& capacity, Seconds now)
      : nodes_(nodes), now_(now), supply_(capacity.size()) {
    for (size_t pool = 0; pool < capacity.size(); ++pool)
      supply_[pool].free = capacity[pool].free;
    for (JobRecord* job : line) {
      if (!job->has_gang()) continue;
      gangs_.push_back(job);
      Supply& supply = supply_[job->pool];
      (job->job().state() == v1::Job::RUNNING ? supply.behind : supply.soon) +=
          Reusable(*job);
    }
  }

  Decisions Walk(const ServingOrder& line) && {
    for (JobRecord* job : line) {
      if (std::ranges::all_of(supply_, &Supply::exhausted)) break;
      if (!job->has_gang()) {
        VisitQueued(*job);
      } else if (job->job().state() == v1::Job::STOPPING) {
        VisitStopping(*job);
      } else if (!victims_.contains(job)) {
        VisitRunning(*job);
      }
    }
    return std::move(decisions_);
  }

 private:
  struct Supply {
    bool exhausted() const { return free + soon + behind == 0; }
    void Reserve(int count) {
      const int later = std::min(count, soon);
      soon -= later;
      free -= count - later;
    }

    int free = 0;
    int soon = 0;    // Held by gangs that are stopping.
    int behind = 0;  // Held by running jobs that the walk has yet to reach.
  };

  void VisitQueued(JobRecord& job) {
    job.awaits_room = false;
    if (job.starts_after > now_) return ReconsiderAt(job.starts_after);
    // Best is to start now, on the most workers; next to wait for devices that
    // are on their way; and last to preempt. A job keeps to its GPU model.
    std::tuple<int, int, bool> best{};
    int chosen = 0;
    for (int pool = 0; pool < std::ssize(supply_); ++pool) {
      const int least = LeastWithinReach(job, pool);
      if (least == 0) continue;
      const Supply& supply = supply_[pool];
      const std::tuple merit(
          supply.free >= least ? 3 : (supply.free + supply.soon >= least) + 1,
          Usable(job, supply.free), pool == job.pool);
      if (merit <= best) continue;
      best = merit;
      chosen = pool;
    }
    const auto [way, workers, same_pool] = best;
    if (way == 0) return;
    if (way == 3) {
      supply_[chosen].free -= workers;
      decisions_.starts.push_back({&job, chosen, workers});
      return;
    }
    const int least = job.fits[chosen].least_workers;
    if (way == 1) Preempt(job, chosen, least);
    supply_[chosen].Reserve(least);
    job.awaits_room = true;
  }

  // It will want devices again in a moment, so no job behind it gets them.
  void VisitStopping(const JobRecord& job) {
    if (job.stored.attempt().intent() > internal::StoredJob::REQUEUE) return;
    Supply& supply = supply_[job.pool];
    const int reach = supply.free + supply.soon;
    if (reach >= LeastWorkers(job.stored.spec()))
      supply.Reserve(Usable(job, reach));
  }

  void VisitRunning(JobRecord& job) {
    Supply& supply = supply_[job.pool];
    const int held = Reusable(job);
    const int size = static_cast<int>(job.hosts.size());
    supply.behind -= held;
    const int gain = Usable(job, held + supply.free) - held;
    if (held + gain <= size) return;
    supply.free -= gain;
    if (job.grows_after > now_) return ReconsiderAt(job.grows_after);
    decisions_.growths.push_back(&job);
  }

  // The fewest workers that the job can start on in the pool, or 0 if even all
  // that it may take there is too little.
  int LeastWithinReach(JobRecord& job, int pool) const {
    const Supply& supply = supply_[pool];
    const int reach = supply.free + supply.soon + supply.behind;
    if (reach < LeastWorkers(job.stored.spec()) ||
        nodes_.pools()[pool].is_gpu() != WantsGpus(job))
      return 0;
    if (KnownFit(job, nodes_, pool) == nullptr) {
      job.fits.resize(supply_.size());
      job.fits[pool] = FitPool(job.resolved, nodes_.pools()[pool]);
    }
    return job.fits[pool].least_workers <= reach ? job.fits[pool].least_workers
                                                 : 0;
  }

  // From the back of the line, and then sparing any that is not needed.
  void Preempt(const JobRecord& job, int pool, int needed) {
    Supply& supply = supply_[pool];
    int surplus = supply.free + supply.soon - needed;
    std::vector<JobRecord*> candidates;
    for (auto entry = gangs_.rbegin(); surplus < 0; ++entry) {
      JobRecord* other = *entry;
      if (other->pool != pool || other->job().state() != v1::Job::RUNNING ||
          victims_.contains(other))
        continue;
      candidates.insert(candidates.begin(), other);
      surplus += Reusable(*other);
    }
    for (JobRecord* candidate : candidates) {
      const int held = Reusable(*candidate);
      if (held <= surplus) {
        surplus -= held;
        continue;
      }
      supply.behind -= held;
      supply.soon += held;
      victims_.insert(candidate);
      decisions_.preemptions.push_back({candidate, &job});
    }
  }

  void ReconsiderAt(Seconds moment) {
    decisions_.reconsider_at = std::min(decisions_.reconsider_at, moment);
  }

  ServingOrder gangs_;
  const NodeTable& nodes_;
  const Seconds now_;
  std::vector<Supply> supply_;
  std::set<const JobRecord*> victims_;
  Decisions decisions_;
};

std::string ExplainNoGpus(const NodeTable& nodes) {
  std::string text = "It needs a GPU, and no node in service has one.";
  int shown = 0;
  for (const auto& [name, node] : nodes.records()) {
    const std::string& problem = node.stored.node().gpu_problem();
    if (!node.connected || problem.empty()) continue;
    text += fmt::format(" On {}: {}", name, problem);
    if (++shown == 3) break;
  }
  return text;
}

}  // namespace

std::vector<Capacity> CountCapacity(const NodeTable& nodes) {
  std::vector<Capacity> capacity(nodes.pools().size());
  for (const auto& [name, node] : nodes.records()) {
    if (!node.open()) continue;
    for (const NodeRecord::Shelf& shelf : node.shelves) {
      capacity[shelf.pool].total += shelf.total;
      capacity[shelf.pool].free += shelf.free;
    }
  }
  return capacity;
}

Decisions Decide(const ServingOrder& line, const NodeTable& nodes,
                 const std::vector<Capacity>& capacity, Seconds now) {
  return SchedulingPass(line, nodes, capacity, now).Walk(line);
}

bool HasRoomWithout(const JobRecord& job, const NodeTable& nodes,
                    const NodeRecord& excluded) {
  int total = CountCapacity(nodes)[job.pool].total;
  for (const NodeRecord::Shelf& shelf : excluded.shelves) {
    if (excluded.open() && shelf.pool == job.pool) total -= shelf.total;
  }
  const PoolFit* fit = KnownFit(job, nodes, job.pool);
  return total >= (fit != nullptr ? fit->least_workers
                                  : LeastWorkers(job.stored.spec()));
}

std::string ExplainWait(const JobRecord& job, const NodeTable& nodes,
                        const std::vector<Capacity>& capacity, Seconds now) {
  const std::string_view device = WantsGpus(job) ? "GPU" : "slot";
  int least = LeastWorkers(job.stored.spec());
  Capacity roomiest;
  std::string advice;
  for (int pool = 0; pool < std::ssize(capacity); ++pool) {
    if (nodes.pools()[pool].is_gpu() != WantsGpus(job) ||
        capacity[pool].total <= roomiest.total)
      continue;
    const PoolFit* fit = KnownFit(job, nodes, pool);
    if (fit != nullptr && fit->least_workers == 0) {
      advice = fit->advice;
      continue;
    }
    roomiest = capacity[pool];
    if (fit != nullptr) least = fit->least_workers;
  }
  if (roomiest.total == 0 && !advice.empty())
    return "No node in service can hold it. " + advice;
  if (roomiest.total == 0 && WantsGpus(job)) return ExplainNoGpus(nodes);
  if (roomiest.total < least) {
    return fmt::format(
        "It needs {}{}, and the nodes in service have {} in all. Start more "
        "agents, or lower resources.{}.",
        Plural(least, device), WantsGpus(job) ? " of one model" : "",
        roomiest.total,
        job.resources().has_min_workers() ? "min_workers" : "workers");
  }
  if (job.starts_after > now) return "It waits a moment before it restarts.";
  if (job.awaits_room) return "It waits for other jobs to save and make room.";
  if (roomiest.free >= least)
    return "It waits behind jobs that the free devices are kept for.";
  return fmt::format("It waits for running jobs to leave {} free.",
                     Plural(least, device));
}

}  // namespace lockstep
