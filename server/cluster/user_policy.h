#pragma once

#include <map>
#include <string>

#include "base/status.h"
#include "lockstep/internal/cluster_state.pb.h"

namespace lockstep {

// What each user may ask for, as the operator's policy file has it.
class UserPolicy {
 public:
  UserPolicy(internal::UserLimits defaults,
             std::map<std::string, internal::UserLimits> users)
      : defaults_(std::move(defaults)), users_(std::move(users)) {}

  // An admin has only the limits of their own entry.
  internal::UserLimits LimitsOf(const std::string& user, bool is_admin) const;

  // Errors: PERMISSION_DENIED.
  absl::Status CheckJob(const v1::JobSpec& spec, const std::string& user,
                        bool is_admin) const;

  // Those with an entry of their own.
  const std::map<std::string, internal::UserLimits>& users() const {
    return users_;
  }

 private:
  internal::UserLimits defaults_;
  std::map<std::string, internal::UserLimits> users_;
};

}  // namespace lockstep
