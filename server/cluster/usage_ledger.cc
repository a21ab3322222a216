#include "server/cluster/usage_ledger.h"

#include <algorithm>
#include <cmath>

namespace lockstep {

UsageLedger::UsageLedger(std::vector<internal::StoredUser> users,
                         Transition& transition)
    : transition_(transition) {
  for (internal::StoredUser& user : users) {
    const std::string name = user.name();
    users_[name] = std::move(user);
  }
}

void UsageLedger::Charge(JobRecord& record) {
  const v1::Usage& now = record.job().usage();
  const v1::Usage& before = record.stored.charged();
  const double device_seconds = now.device_seconds() - before.device_seconds();
  if (device_seconds == 0 && now.tokens() == before.tokens() &&
      now.energy_joules() == before.energy_joules())
    return;
  const std::string& owner = record.job().owner();
  const double recent = RecentSeconds(owner) + device_seconds;
  internal::StoredUser& user = users_[owner];
  user.set_name(owner);
  user.set_recent_device_seconds(recent);
  user.set_recent_at(transition_.time().seconds());
  v1::Usage& sum = *user.mutable_usage();
  sum.set_device_seconds(sum.device_seconds() + device_seconds);
  sum.set_running_seconds(sum.running_seconds() + now.running_seconds() -
                          before.running_seconds());
  sum.set_useful_seconds(sum.useful_seconds() + now.useful_seconds() -
                         before.useful_seconds());
  sum.set_tokens(sum.tokens() + now.tokens() - before.tokens());
  if (now.has_energy_joules())
    sum.set_energy_joules(sum.energy_joules() + now.energy_joules() -
                          before.energy_joules());
  if (now.has_cost()) sum.set_cost(sum.cost() + now.cost() - before.cost());
  *record.stored.mutable_charged() = now;
  transition_.Add(action::JobChanged{record.id()});
  transition_.Add(action::UserChanged{owner});
}

double UsageLedger::RecentSeconds(const std::string& user) const {
  constexpr Seconds kHalfLife = std::chrono::hours(7 * 24);
  const auto found = users_.find(user);
  if (found == users_.end()) return 0;
  const Seconds age(std::max<int64_t>(
      0, transition_.time().seconds() - found->second.recent_at()));
  return found->second.recent_device_seconds() * std::exp2(-age / kHalfLife);
}

}  // namespace lockstep
