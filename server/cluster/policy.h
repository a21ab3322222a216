#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "server/cluster/price_list.h"
#include "server/cluster/user_policy.h"

namespace lockstep {

// A length of time, or a moment on the coordinator's own clock, which neither
// jumps nor runs while the coordinator is stalled.
using Seconds = std::chrono::duration<double>;

inline constexpr size_t kMaxWaitingJobs = 10'000;
inline constexpr size_t kMaxEndedJobs = 1000;
inline constexpr size_t kMaxNodes = 10'000;

// What the cluster's operator decides.
struct Policy {
  internal::UserLimits LimitsOf(const std::string& user, bool is_admin) const {
    return users ? users->LimitsOf(user, is_admin) : internal::UserLimits();
  }
  // A job with no owner is from before there were any, or from no token.
  internal::UserLimits LimitsOf(const internal::StoredJob& job) const {
    return LimitsOf(job.job().owner(),
                    job.by_admin() || job.job().owner().empty());
  }
  // Those that a user's new job may use, or a stored one; any, if there are
  // none.
  std::vector<std::string> FoldersFor(const std::string& user,
                                      bool is_admin) const;
  std::vector<std::string> FoldersFor(const internal::StoredJob& job) const;

  // A node that says nothing for this long is lost.
  Seconds lease{10};
  // The least time for which a gang may stand still.
  Seconds hang{20};
  // The folders that jobs may use, without symbolic links; any, if empty.
  std::vector<std::string> allowed_paths;
  // A job leaves a node that has held it back for this long.
  std::optional<Seconds> move_stragglers_after;
  PriceList prices;
  // Of a job that is submitted, so that one that fails there preempts nobody.
  bool checks_first_records = true;
  // With it there are quotas, and users take turns.
  std::optional<UserPolicy> users;
  // New jobs are to be reported to MLflow.
  bool tracks_jobs = false;
  // Where users' storage areas lie, without symbolic links; "" for none.
  std::string storage;
};

}  // namespace lockstep
