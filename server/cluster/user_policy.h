#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/status.h"
#include "lockstep/internal/cluster_state.pb.h"

namespace lockstep {

// What each user may ask for, as the operator's policy file has it. Copies
// share their limits, so that admission and scheduling see an edit at the same
// time. Threading: any thread may call any method.
class UserPolicy {
 public:
  UserPolicy(internal::UserLimits defaults,
             std::map<std::string, internal::UserLimits> users);

  // In every copy of this one.
  void Replace(const UserPolicy& edited);
  // Counts those replacements.
  int64_t edits() const;

  // An admin has only the limits of their own entry.
  internal::UserLimits LimitsOf(const std::string& user, bool is_admin) const;

  // Errors: PERMISSION_DENIED.
  absl::Status CheckJob(const v1::JobSpec& spec, const std::string& user,
                        bool is_admin) const;

  std::vector<std::string> NamesWithEntries() const;

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;
};

}  // namespace lockstep
