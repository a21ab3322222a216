#pragma once

#include <functional>
#include <memory>

#include "worker/engine/dry_run.h"
#include "worker/engine/trainer.h"

namespace lockstep {

// Where a batch does not divide evenly, ranks have one of two sizes of share,
// and these two have both.
enum class DryRunRank : uint8_t { kFirst, kLast };

// Queues a rank's warm-up on the given streams, and runs nothing. It has
// every kind of op that a whole step has. `then` may have the trainer queue
// more.
inline absl::Status DryRunWarmUp(
    const v1::ResolvedJob& job, DryRunRank rank,
    std::function<std::unique_ptr<Stream>()> create_stream,
    const std::function<void(Trainer&)>& then = nullptr) {
  DryRunDevice device(std::move(create_stream));
  const Workload work = WorkloadOf(job.spec());
  const auto one_of = [&](int size) {
    return AbsentPeers(rank == DryRunRank::kFirst ? 0 : size - 1, size);
  };
  AbsentPeers peers = one_of(work.workers);
  AbsentPeers group = one_of(work.shard_group);
  AbsentPeers replicas = one_of(work.replicas());
  ASSIGN_OR_RETURN(const auto trainer,
                   Trainer::Create(
                       job, device, peers, [] { return false; },
                       work.has_shard_groups() ? ShardGroups{&group, &replicas}
                                               : ShardGroups{}));
  if (then) then(*trainer);
  return absl::OkStatus();
}

}  // namespace lockstep
