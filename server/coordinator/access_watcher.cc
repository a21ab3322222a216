#include "server/coordinator/access_watcher.h"

namespace lockstep {

AccessWatcher::AccessWatcher(Coordinator& coordinator,
                             std::shared_ptr<Authenticator> tokens,
                             std::optional<PolicyFile> policy)
    : coordinator_(coordinator),
      tokens_(std::move(tokens)),
      policy_(std::move(policy)),
      poller_([this] {
        while (coordinator_.CheckReady().ok()) {
          CatchUp();
          std::this_thread::sleep_for(std::chrono::milliseconds(200));
        }
      }) {}

void AccessWatcher::CatchUp() {
  const MutexLock lock(mutex_);
  if (const auto valid = tokens_->AgentTokens())
    coordinator_.RevokeAgentsWithout(*valid);
  if (policy_) policy_->ApplyEdits();
}

}  // namespace lockstep
