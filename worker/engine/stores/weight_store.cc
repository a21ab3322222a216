#include "worker/engine/stores/weight_store.h"

namespace lockstep {

WeightStore::WeightStore(const Arena& arena,
                         const std::vector<BucketShard>& shards,
                         const Workload& work, bool overlap,
                         CommunicationLane& lane)
    : layout_(arena.plan().trained),
      shards_(shards),
      overlap_(overlap),
      lane_(lane),
      frozen_(arena, work.compute),
      in_flight_(shards.size()) {
  if (work.shard_weights)
    fetcher_.emplace(arena, shards, work.compute, overlap, lane);
  while (gathered_.size() < shards.size())
    gathered_.push_back(&lane.NewEvent());
}

Tensor WeightStore::Stored(const Parameter& parameter) {
  if (fetcher_ && IsFetchedWithBlock(parameter))
    return fetcher_->Stored(parameter);
  if (parameter.storage != Storage::kTrainable)
    return frozen_.Stored(parameter);
  const int64_t first = layout_.ExtentOf(parameter).begin;
  const int index = BucketAt(shards_, first);
  AwaitBucket(index);
  const Tensor& bucket = shards_[index].weights;
  return ViewOf(parameter,
                bucket.At(0, first - shards_[index].bucket.extent.begin),
                bucket.dtype);
}

void WeightStore::EnterBlock(int block, int next) {
  if (fetcher_) fetcher_->EnterBlock(block, next);
}

// In the order that forward needs them.
void WeightStore::BeginStep() {
  for (int i = static_cast<int>(shards_.size()) - 1; i >= 0; --i) {
    if (IsDeferred(i)) Gather(i);
  }
  if (fetcher_) fetcher_->Release();
  stale_ = false;
}

void WeightStore::Updated(int bucket) {
  if (!IsDeferred(bucket)) Gather(bucket);
}

void WeightStore::EndStep() {
  if (defer_gathers_) AwaitGathers();
  NoteReplayedStep();
}

void WeightStore::NoteReplayedStep() {
  if (fetcher_) fetcher_->Release();
  stale_ = defer_gathers_;
}

void WeightStore::GatherIfStale() {
  if (stale_) BeginStep();
}

void WeightStore::GatherAll() {
  for (int i = static_cast<int>(shards_.size()) - 1; i >= 0; --i) Gather(i);
  if (fetcher_) fetcher_->Release();
  stale_ = false;
}

void WeightStore::AwaitGathers() {
  for (int i = 0; i < std::ssize(shards_); ++i) AwaitBucket(i);
}

void WeightStore::Gather(int bucket) {
  const BucketShard& shard = shards_[bucket];
  if (shard.owned == shard.bucket.extent || !shard.weights.present()) return;
  lane_.FollowCompute();
  lane_.AllGather(CommunicationLane::Among::kShardGroup, shard.weights, bucket);
  lane_.stream().Record(*gathered_[bucket]);
  in_flight_[bucket] = true;
  if (!overlap_) AwaitBucket(bucket);
}

void WeightStore::AwaitBucket(int bucket) {
  if (!in_flight_[bucket]) return;
  in_flight_[bucket] = false;
  lane_.AwaitEvent(*gathered_[bucket]);
}

}  // namespace lockstep
