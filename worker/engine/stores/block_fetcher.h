#pragma once

#include <array>
#include <vector>

#include "worker/engine/stores/bucket_shard.h"
#include "worker/engine/stores/parameter_access.h"

namespace lockstep {

// Sharded weights: gathers a block's matrices from their owners while the block
// before it runs. Two blocks are whole at a time. All ranks of a group must
// make the same calls, which only queue work. Ownership: borrows its arguments.
class BlockFetcher final : public WeightAccess {
 public:
  BlockFetcher(const Arena& arena, const std::vector<BucketShard>& shards,
               DType compute, bool overlap, CommunicationLane& lane);

  Tensor Stored(const Parameter& parameter) override;
  void EnterBlock(int block, int next) override;

  // For when the owners' weights have changed.
  void Release();

 private:
  struct Slot {
    int block = -1;
    Event* arrived = nullptr;
    bool awaited = true;
  };

  void Fetch(int block);
  void Await(Slot& slot);
  void Gather(const Tensor& own, const Tensor& whole, int bucket);
  std::byte* FrozenStart(int block) const;
  std::byte* TrainedAt(int block, int64_t element) const;

  const Arena& arena_;
  const MemoryPlan& plan_;
  const std::vector<BucketShard>& shards_;
  const DType compute_;
  const bool overlap_;
  CommunicationLane& lane_;
  std::array<Slot, 2> slots_;  // For even blocks and odd ones.
};

}  // namespace lockstep
