#include "server/coordinator/deferred_resolver.h"

#include <algorithm>
#include <vector>

namespace lockstep {
namespace {

constexpr std::chrono::milliseconds kResolverInterval(100);
constexpr int kMostHubTriesAtOnce = 8;

double SecondsBeforeHubTry(int failures) {
  constexpr int kMostDoublings = 6;
  return failures == 0 ? 0 : 1 << std::min(failures - 1, kMostDoublings);
}

}  // namespace

DeferredResolver::DeferredResolver(Coordinator& coordinator,
                                   ResolveById resolve)
    : coordinator_(coordinator),
      resolve_(std::move(resolve)),
      thread_([this] { Run(); }) {}

void DeferredResolver::Run() {
  using Ids = absl::StatusOr<std::vector<std::string>>;
  while (true) {
    const Ids ids = coordinator_.Read([](const Cluster& cluster) -> Ids {
      return cluster.jobs().ReadyToResolve();
    });
    if (!ids.ok()) return;
    for (const std::string& id : *ids) {
      if (!hub_waits_.contains(id)) TryWithoutHub(id);
    }
    FinishHubTries();
    StartHubTries();
    std::this_thread::sleep_for(kResolverInterval);
  }
}

// Most jobs that name the Hub find what they were pinned to in its cache.
void DeferredResolver::TryWithoutHub(const std::string& id) {
  bool would_wait = false;
  absl::StatusOr<event::JobResolved> result = resolve_(id, [&would_wait] {
    would_wait = true;
    return true;
  });
  if (would_wait) {
    hub_waits_.try_emplace(id);
  } else {
    Report(id, std::move(result));
  }
}

void DeferredResolver::FinishHubTries() {
  std::vector<std::string> settled;
  for (auto& [id, wait] : hub_waits_) {
    if (!wait.result.valid() || wait.result.wait_for(std::chrono::seconds(0)) !=
                                    std::future_status::ready)
      continue;
    Report(id, wait.result.get());
    ++wait.failures;
    wait.since_try.Lap();
    if (!AwaitsResolution(id)) settled.push_back(id);
  }
  for (const std::string& id : settled) hub_waits_.erase(id);
}

// Those that have waited longest go first, so that every job gets its turn.
void DeferredResolver::StartHubTries() {
  int running = 0;
  std::vector<std::pair<double, std::string>> due;
  for (const auto& [id, wait] : hub_waits_) {
    const double waited = wait.since_try.Seconds();
    if (wait.result.valid()) {
      ++running;
    } else if (waited >= SecondsBeforeHubTry(wait.failures)) {
      due.emplace_back(waited, id);
    }
  }
  std::ranges::sort(due, std::greater());
  for (const auto& entry : due) {
    if (running++ >= kMostHubTriesAtOnce) return;
    hub_waits_[entry.second].result =
        std::async(std::launch::async, [this, id = entry.second] {
          return resolve_(id, [&] { return !AwaitsResolution(id); });
        });
  }
}

// False too once the coordinator is closed.
bool DeferredResolver::AwaitsResolution(const std::string& id) {
  return coordinator_
      .Read([&](const Cluster& cluster) -> absl::StatusOr<bool> {
        const JobRecord* record = cluster.jobs().Find(id);
        return record != nullptr && record->is_deferred() &&
               !record->job().has_end_time();
      })
      .value_or(false);
}

void DeferredResolver::Report(const std::string& id,
                              absl::StatusOr<event::JobResolved> result) {
  if (!result.ok()) result = event::JobResolved{.status = result.status()};
  result->id = id;
  coordinator_
      .Commit([&](Coordinator::Transaction& held) {
        return held.Apply(*std::move(result));
      })
      .IgnoreError();
}

}  // namespace lockstep
