#include "worker/engine/stores/block_fetcher.h"

namespace lockstep {

BlockFetcher::BlockFetcher(const Arena& arena,
                           const std::vector<BucketShard>& shards,
                           DType compute, bool overlap, CommunicationLane& lane)
    : arena_(arena),
      plan_(arena.plan()),
      shards_(shards),
      compute_(compute),
      overlap_(overlap),
      lane_(lane) {
  for (Slot& slot : slots_) slot.arrived = &lane.NewEvent();
}

Tensor BlockFetcher::Stored(const Parameter& parameter) {
  const int block = parameter.block;
  std::byte* data =
      parameter.storage == Storage::kTrainable
          ? TrainedAt(block, plan_.trained.ExtentOf(parameter).begin)
          : FrozenStart(block) + (plan_.frozen.ExtentOf(parameter).begin -
                                  plan_.frozen.ExtentOfBlock(block).begin);
  return ViewOf(parameter, data, compute_);
}

void BlockFetcher::EnterBlock(int block, int next) {
  Fetch(block);
  if (next >= 0) Fetch(next);
  Await(slots_[block % 2]);
}

void BlockFetcher::Release() {
  for (Slot& slot : slots_) slot.block = -1;
}

void BlockFetcher::Fetch(int block) {
  Slot& slot = slots_[block % 2];
  if (slot.block == block) return;
  // Computation may still be reading the slot, or updating the shards.
  lane_.FollowCompute();
  if (const Tensor own = arena_[plan_.frozen_shards[block]]; own.present()) {
    // A gather moves bits, so any type will do that the libraries know.
    const int64_t words =
        plan_.frozen.ExtentOfBlock(block).size() / SizeOf(DType::kF32);
    Gather(own, Tensor::Dense(FrozenStart(block), DType::kF32, 1, words),
           /*bucket=*/-1);
  }
  const Range trained = plan_.trained.ExtentOfBlock(block);
  for (int64_t next = trained.begin; next < trained.end;) {
    const int index = BucketAt(shards_, next);
    const Range extent = shards_[index].bucket.extent;
    Gather(shards_[index].owned_weights,
           Tensor::Dense(TrainedAt(block, extent.begin), compute_, 1,
                         extent.size()),
           index);
    next = extent.end;
  }
  lane_.stream().Record(*slot.arrived);
  slot.block = block;
  slot.awaited = false;
  if (!overlap_) Await(slot);
}

void BlockFetcher::Await(Slot& slot) {
  if (!std::exchange(slot.awaited, true)) lane_.AwaitEvent(*slot.arrived);
}

void BlockFetcher::Gather(const Tensor& own, const Tensor& whole, int bucket) {
  constexpr auto kGroup = CommunicationLane::Among::kShardGroup;
  lane_.stream().Begin({.name = "copy own shard", .bucket = bucket});
  lane_.stream().Copy(own.data, whole.data + lane_.rank(kGroup) * own.bytes(),
                      own.bytes());
  lane_.AllGather(kGroup, whole, bucket);
}

std::byte* BlockFetcher::FrozenStart(int block) const {
  return arena_[plan_.fetched_blocks].At(block % 2);
}

std::byte* BlockFetcher::TrainedAt(int block, int64_t element) const {
  return FrozenStart(block) + plan_.frozen.ExtentOfBlock(block).size() +
         (element - plan_.trained.ExtentOfBlock(block).begin) *
             SizeOf(compute_);
}

}  // namespace lockstep
