#pragma once

#include <memory>

#include "plan/workload.h"
#include "worker/backend.h"

namespace lockstep {

// A rank's connections to the others.
struct Gang {
  // Returns once all ranks have met.
  static absl::StatusOr<Gang> Connect(Backend& backend,
                                      const GangOptions& options,
                                      const Workload& work,
                                      Rendezvous& rendezvous);

  ShardGroups groups() const { return {group.get(), replicas.get()}; }

  std::unique_ptr<Communicator> all;
  // Null unless the job has several shard groups.
  std::unique_ptr<Communicator> group;
  std::unique_ptr<Communicator> replicas;
};

}  // namespace lockstep
