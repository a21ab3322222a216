#include "server/cluster/fair_share.h"

#include <algorithm>
#include <limits>
#include <ranges>
#include <set>
#include <unordered_map>

#include "base/units.h"

namespace lockstep {
namespace {

// Less than any usage.
constexpr double kInTurn = -1;

// Within one, usage decides.
using Tier = std::pair<bool, int64_t>;

Tier TierOf(const JobRecord& job) {
  return {job.share.beyond_quota, job.key().first};
}

}  // namespace

ServingOrder FairShare::Order(const JobLine& line) const {
  const auto jobs = std::views::values(line);
  ServingOrder order(jobs.begin(), jobs.end());
  if (!policy_.users) return order;
  // A restarted coordinator has forgotten who passed whom.
  for (JobRecord* job : order) {
    if (job->job().state() == v1::Job::RUNNING && !job->share.standing)
      job->share.standing = kInTurn;
  }
  ApplyQuotas(order);
  std::unordered_map<std::string_view, double> used;
  std::vector<std::pair<std::tuple<Tier, double, int64_t>, JobRecord*>> keyed;
  keyed.reserve(order.size());
  for (JobRecord* job : order) {
    const std::string& owner = job->job().owner();
    const auto [usage, is_new] = used.try_emplace(owner);
    if (is_new) usage->second = ledger_.RecentSeconds(owner);
    keyed.push_back({{TierOf(*job), job->share.standing.value_or(usage->second),
                      job->stored.arrived()},
                     job});
  }
  std::ranges::sort(keyed);
  std::map<Tier, int64_t> latest_queued;
  for (size_t i = 0; i < keyed.size(); ++i) {
    JobRecord& job = *(order[i] = keyed[i].second);
    int64_t& latest = latest_queued[TierOf(job)];
    job.share.place = static_cast<int>(i);
    job.share.is_overtaken = latest > job.stored.arrived();
    if (!job.has_gang()) latest = std::max(latest, job.stored.arrived());
  }
  return order;
}

// A user's quota goes to their jobs by priority, and then to those that have
// started. GPUs and CPU slots are counted apart.
void FairShare::ApplyQuotas(ServingOrder order) const {
  struct Account {
    int quota = 0;
    int in_use = 0;
    // Or smaller jobs would keep an earlier one out of the quota for ever.
    bool is_held = false;
  };
  std::ranges::stable_sort(order, {}, [](const JobRecord* job) {
    return std::pair(job->key().first, !job->share.standing);
  });
  std::map<std::pair<std::string_view, int>, Account> accounts;
  for (JobRecord* job : order) {
    const auto [entry, is_new] =
        accounts.try_emplace({job->job().owner(), job->resources().device()});
    Account& account = entry->second;
    if (is_new) {
      const internal::UserLimits limits = policy_.LimitsOf(job->stored);
      account.quota =
          limits.has_gpus() ? limits.gpus() : std::numeric_limits<int>::max();
    }
    const int wanted = job->resources().workers();
    JobRecord::Share& share = job->share;
    share.quota_in_use = account.in_use;
    share.beyond_quota = wanted > account.quota - account.in_use ||
                         (account.is_held && !share.standing);
    if (!share.beyond_quota) {
      account.in_use += wanted;
    } else if (wanted <= account.quota && !share.standing) {
      account.is_held = true;
    }
  }
}

void FairShare::NoteServed(const ServingOrder& order,
                           const std::vector<Capacity>& capacity) const {
  if (!policy_.users) return;
  const int roomiest = std::ranges::max(capacity, {}, &Capacity::total).total;
  std::set<Tier> waiting;
  for (JobRecord* job : order) {
    std::optional<double>& standing = job->share.standing;
    if (!job->has_gang()) {
      if (LeastWorkers(job->stored.spec()) <= roomiest)
        waiting.insert(TierOf(*job));
    } else if (job->job().state() == v1::Job::RUNNING) {
      if (!standing) standing = ledger_.RecentSeconds(job->job().owner());
      if (!waiting.contains(TierOf(*job))) standing = kInTurn;
    }
  }
}

std::string FairShare::ExplainWait(const JobRecord& job) const {
  if (!job.share.beyond_quota)
    return job.share.is_overtaken ? "Users who have used less go first." : "";
  const int taken = job.share.quota_in_use;
  return fmt::format(
      "It is beyond {}'s quota of {}{}, so it runs only on idle ones.",
      job.job().owner(),
      Plural(policy_.LimitsOf(job.stored).gpus(),
             job.resources().device() == v1::ResourcesSpec::DEVICE_CUDA
                 ? "GPU"
                 : "slot"),
      taken > 0 ? fmt::format(", of which earlier jobs take {}", taken) : "");
}

}  // namespace lockstep
