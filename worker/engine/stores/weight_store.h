#pragma once

#include <optional>
#include <vector>

#include "worker/engine/stores/block_fetcher.h"
#include "worker/engine/stores/frozen_weights.h"

namespace lockstep {

// A rank's weights, sharded or not, and the gathers that bring it the other
// ranks' updates. All ranks must make the same calls, which only queue work.
// Ownership: borrows its arguments.
class WeightStore final : public WeightAccess {
 public:
  WeightStore(const Arena& arena, const std::vector<BucketShard>& shards,
              const Workload& work, bool overlap, CommunicationLane& lane);

  Tensor Stored(const Parameter& parameter) override;
  void EnterBlock(int block, int next) override;

  // A graph must wait for all that it starts, yet the blocks' weights should
  // travel during the next forward pass. So from this call on, their gathers
  // are left for the next step to begin with.
  void DeferGathers() { defer_gathers_ = true; }

  // Queues the same work whatever came before, so that it can be captured.
  void BeginStep();
  // This rank has updated its part of the bucket.
  void Updated(int bucket);
  void EndStep();
  // In place of those three, when a graph has replayed them.
  void NoteReplayedStep();

  // Before any use of the weights outside a step.
  void GatherIfStale();
  // This rank has loaded its part of every bucket.
  void GatherAll();
  // Holds computation until all gathers are done.
  void AwaitGathers();

 private:
  bool IsDeferred(int bucket) const {
    return defer_gathers_ && shards_[bucket].bucket.transient;
  }
  void Gather(int bucket);
  void AwaitBucket(int bucket);

  const ParameterLayout& layout_;
  const std::vector<BucketShard>& shards_;
  const bool overlap_;
  CommunicationLane& lane_;
  FrozenWeights frozen_;
  std::optional<BlockFetcher> fetcher_;
  std::vector<Event*> gathered_;
  std::vector<bool> in_flight_;
  bool defer_gathers_ = false;
  bool stale_ = false;
};

}  // namespace lockstep
