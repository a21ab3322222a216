#pragma once

#include <string>
#include <vector>

#include "server/cluster/output_needs.h"
#include "server/cluster/scheduler.h"
#include "server/cluster/transition.h"

namespace lockstep {

// Gives a new attempt its devices, and sends each rank its task.
// Ownership: borrows all that it is given.
class GangLauncher {
 public:
  GangLauncher(const Policy& policy, NodeTable& nodes, const OutputNeeds& needs,
               Transition& transition)
      : policy_(policy),
        nodes_(nodes),
        needs_(needs),
        transition_(transition) {}

  void Start(const Decisions::Start& start);

 private:
  // Where a rank is to run.
  struct Seat {
    NodeRecord* node;
    std::string gpu;  // Empty for any.
  };

  std::vector<Seat> FormerSeats(const Decisions::Start& start);
  std::vector<Seat> Place(const Decisions::Start& start);
  void SendTasks(JobRecord& record, const v1::JobSpec& spec,
                 const std::vector<const v1::Gpu*>& gpus);

  const Policy& policy_;
  NodeTable& nodes_;
  const OutputNeeds& needs_;
  Transition& transition_;
};

}  // namespace lockstep
