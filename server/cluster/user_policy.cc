#include "server/cluster/user_policy.h"

#include <atomic>

#include "absl/strings/str_replace.h"
#include "base/mutex.h"

namespace lockstep {

struct UserPolicy::Shared {
  struct Entries {
    internal::UserLimits defaults;
    std::map<std::string, internal::UserLimits> users;
  };

  std::shared_ptr<const Entries> Get() {
    const MutexLock lock(mutex);
    return entries;
  }
  void Set(std::shared_ptr<const Entries> edited) {
    const MutexLock lock(mutex);
    entries = std::move(edited);
  }

  std::atomic<int64_t> edits = 0;
  Mutex mutex;
  std::shared_ptr<const Entries> entries ABSL_GUARDED_BY(mutex);
};

UserPolicy::UserPolicy(internal::UserLimits defaults,
                       std::map<std::string, internal::UserLimits> users)
    : shared_(std::make_shared<Shared>()) {
  shared_->Set(std::make_shared<const Shared::Entries>(
      Shared::Entries{std::move(defaults), std::move(users)}));
}

void UserPolicy::Replace(const UserPolicy& edited) {
  shared_->Set(edited.shared_->Get());
  ++shared_->edits;
}

int64_t UserPolicy::edits() const { return shared_->edits; }

std::vector<std::string> UserPolicy::NamesWithEntries() const {
  const auto entries = shared_->Get();
  std::vector<std::string> names;
  names.reserve(entries->users.size());
  for (const auto& [name, limits] : entries->users) names.push_back(name);
  return names;
}

internal::UserLimits UserPolicy::LimitsOf(const std::string& user,
                                          bool is_admin) const {
  const auto entries = shared_->Get();
  internal::UserLimits limits =
      is_admin ? internal::UserLimits() : entries->defaults;
  if (const auto own = entries->users.find(user); own != entries->users.end()) {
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
