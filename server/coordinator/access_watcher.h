#pragma once

#include <memory>
#include <optional>
#include <thread>

#include "server/access/access.h"
#include "server/access/policy_file.h"
#include "server/coordinator/coordinator.h"

namespace lockstep {

// Tells the coordinator of edits to the policy and to the agents' tokens.
// Ownership: borrows the coordinator, which must be closed before this ends.
// Threading: any thread may call any method.
class AccessWatcher {
 public:
  AccessWatcher(Coordinator& coordinator, std::shared_ptr<Authenticator> tokens,
                std::optional<PolicyFile> policy);

  // It calls this by itself, several times a second. Call it too before a
  // request that must not act on what an edit has just replaced.
  void CatchUp();

 private:
  Coordinator& coordinator_;
  const std::shared_ptr<Authenticator> tokens_;
  Mutex mutex_;
  std::optional<PolicyFile> policy_ ABSL_GUARDED_BY(mutex_);
  std::jthread poller_;
};

}  // namespace lockstep
