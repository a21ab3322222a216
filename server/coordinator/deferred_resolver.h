#pragma once

#include <functional>
#include <future>
#include <map>
#include <string>
#include <thread>

#include "base/stopwatch.h"
#include "server/coordinator/coordinator.h"

namespace lockstep {

// Resolves each job that follows another, once that has succeeded. A job that
// needs an answer from the Hub waits for it on another thread, so it holds up
// no job that does not. Through an outage it stays queued, and tries again.
// Ownership: borrows the coordinator, which must be closed before this ends.
class DeferredResolver {
 public:
  // Called on several threads. It asks `cancelled` while it waits for the Hub.
  using ResolveById = std::function<absl::StatusOr<event::JobResolved>(
      const std::string& id, const std::function<bool()>& cancelled)>;

  DeferredResolver(Coordinator& coordinator, ResolveById resolve);

 private:
  struct HubWait {
    // Valid while a try runs.
    std::future<absl::StatusOr<event::JobResolved>> result;
    int failures = 0;
    Stopwatch since_try;
  };

  void Run();
  void TryWithoutHub(const std::string& id);
  void FinishHubTries();
  void StartHubTries();
  bool AwaitsResolution(const std::string& id);
  void Report(const std::string& id, absl::StatusOr<event::JobResolved> result);

  Coordinator& coordinator_;
  const ResolveById resolve_;
  std::map<std::string, HubWait> hub_waits_;  // By job. Only `thread_` uses it.
  std::jthread thread_;
};

}  // namespace lockstep
