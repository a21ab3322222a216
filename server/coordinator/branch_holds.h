#pragma once

#include <map>
#include <string>
#include <thread>
#include <utility>

#include "base/allowed_paths.h"
#include "base/file.h"
#include "server/coordinator/coordinator.h"

namespace lockstep {

// Holds the checkpoints that waiting branches start from, on a thread of its
// own. That reaches a parent which OutputNeeds cannot tell, since it is
// `lockstep run`'s or another coordinator's. It needs only to read them.
// Ownership: borrows the coordinator.
class BranchHolds {
 public:
  BranchHolds(Coordinator& coordinator, AllowedPaths allowed);

 private:
  using FolderAndStep = std::pair<std::string, int>;

  void Update();

  Coordinator& coordinator_;
  const AllowedPaths allowed_;
  std::map<FolderAndStep, UniqueFd> holds_;
  int64_t updates_ = 0;
  std::jthread thread_;
};

}  // namespace lockstep
