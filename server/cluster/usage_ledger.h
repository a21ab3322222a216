#pragma once

#include <map>
#include <string>
#include <vector>

#include "server/cluster/transition.h"

namespace lockstep {

// What each user's jobs have taken. It outlasts the jobs' own records.
// Ownership: borrows the transition.
class UsageLedger {
 public:
  UsageLedger(std::vector<internal::StoredUser> users, Transition& transition);

  // Adds what the job has taken since it was last charged.
  void Charge(JobRecord& record);

  // Device time that counts for half as much with each week since.
  double RecentSeconds(const std::string& user) const;
  const std::map<std::string, internal::StoredUser>& users() const {
    return users_;
  }

 private:
  Transition& transition_;
  std::map<std::string, internal::StoredUser> users_;
};

}  // namespace lockstep
