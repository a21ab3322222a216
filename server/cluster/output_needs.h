#pragma once

#include <map>
#include <set>
#include <string>

#include "server/cluster/job_table.h"

namespace lockstep {

// The checkpoints and exports that jobs have yet to start from. It tells the
// jobs that run in those folders, so that they do not prune them.
// Ownership: borrows all that it is given.
class OutputNeeds {
 public:
  OutputNeeds(JobTable& jobs, Transition& transition)
      : jobs_(jobs), transition_(transition) {}

  // For a job that is new, or newly resolved.
  void Add(const JobRecord& record);
  // Jobs may have ended or got past their start.
  void Reconsider() { is_stale_ = true; }
  // An agent has connected, and may have missed what it was told.
  void Repeat() { is_stale_ = repeats_ = true; }
  // Acts on the three above.
  void Update();

  internal::NeededOutputs Of(const JobRecord& record) const;
  // By output folder, as the jobs that need it name it.
  const std::map<std::string, internal::NeededOutputs>& by_folder() const {
    return by_folder_;
  }

 private:
  JobTable& jobs_;
  Transition& transition_;
  std::set<std::string> needing_jobs_;
  std::map<std::string, internal::NeededOutputs> by_folder_;
  bool is_stale_ = false;
  bool repeats_ = false;
};

}  // namespace lockstep
