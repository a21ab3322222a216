#include "server/cluster/user_policy.h"

#include "absl/strings/str_replace.h"

namespace lockstep {

internal::UserLimits UserPolicy::LimitsOf(const std::string& user,
                                          bool is_admin) const {
  internal::UserLimits limits = is_admin ? internal::UserLimits() : defaults_;
  if (const auto own = users_.find(user); own != users_.end()) {
    if (!own->second.folders().empty()) limits.clear_folders();
    limits.MergeFrom(own->second);
  }
  for (std::string& folder : *limits.mutable_folders())
    absl::StrReplaceAll({{"$USER", user}}, &folder);
  return limits;
}

absl::Status UserPolicy::CheckJob(const v1::JobSpec& spec,
                                  const std::string& user,
                                  bool is_admin) const {
  const internal::UserLimits limits = LimitsOf(user, is_admin);
  const auto refusal = [&](std::string_view key, auto asked, auto most) {
    return Error(absl::StatusCode::kPermissionDenied,
                 "resources.{} is {}, but the cluster's policy allows {} at "
                 "most {}. Lower it.",
                 key, asked, user, most);
  };
  const v1::ResourcesSpec& resources = spec.resources();
  if (limits.has_max_priority() && resources.priority() > limits.max_priority())
    return refusal("priority", resources.priority(), limits.max_priority());
  if (limits.has_max_hours() && resources.max_hours() > limits.max_hours())
    return refusal("max_hours", resources.max_hours(), limits.max_hours());
  return absl::OkStatus();
}

}  // namespace lockstep
