#include "comm/bucket_reducer.h"

#include <algorithm>
#include <utility>

namespace lockstep {

using Among = CommunicationLane::Among;

BucketReducer::BucketReducer(CommunicationLane& lane, Stream& compute,
                             std::vector<GradientBucket> buckets,
                             Options options)
    : lane_(lane),
      compute_(compute),
      buckets_(std::move(buckets)),
      options_(options),
      progress_(buckets_.size()) {
  for (Progress& progress : progress_) progress.reduced = &lane.NewEvent();
}

void BucketReducer::BeginPass(double* squares) {
  squares_ = squares;
  finished_ = 0;
}

void BucketReducer::BeforeWrite(int bucket) {
  Claim(bucket, buckets_[bucket].cleared_parts);
}

bool BucketReducer::IsFirstWrite(int bucket, const Tensor& part) {
  std::vector<const std::byte*>& replaced = progress_[bucket].replaced_parts;
  if (std::ranges::find(replaced, part.data) != replaced.end()) return false;
  replaced.push_back(part.data);
  return true;
}

void BucketReducer::Finished(int count) {
  for (; finished_ < count; ++finished_) {
    const GradientBucket& bucket = buckets_[finished_];
    if (!last_pass() && bucket.follows < 0) continue;
    // If nothing has written it, this rank had no micro-batch, and sends zeros.
    Claim(finished_, {&bucket.local, 1});
    progress_[finished_].claimed = false;
    progress_[finished_].replaced_parts.clear();
    // Alone, the whole device measures it while it is still in the cache.
    lane_.size() == 1 ? AddSquares(bucket, compute_) : Send(finished_);
  }
}

void BucketReducer::EndPass() {
  Finished(static_cast<int>(buckets_.size()));
  first_pass_ = last_pass();
  if (last_pass() && lane_.size() > 1) lane_.AwaitAll();
}

void BucketReducer::Claim(int index, std::span<const Tensor> cleared_parts) {
  if (std::exchange(progress_[index].claimed, true)) return;
  if (const int follows = buckets_[index].follows; follows >= 0)
    lane_.AwaitEvent(*progress_[follows].reduced);
  for (const Tensor& part : cleared_parts) compute_.Run(Zero{part});
}

void BucketReducer::Send(int index) {
  TimedStream& stream = lane_.stream();
  lane_.FollowCompute();
  Reduce(index);
  if (last_pass()) {
    if (lane_.has_groups()) ReduceAcrossGroups(index);
    stream.Begin({.name = "norm of", .bucket = index});
    AddSquares(buckets_[index], stream);
  }
  stream.EndPhase();
  stream.Record(*progress_[index].reduced);
  if (!options_.overlap) lane_.AwaitEvent(*progress_[index].reduced);
}

void BucketReducer::Reduce(int index) {
  const Tensor& local = buckets_[index].local;
  const Tensor& sum = buckets_[index].sum;
  TimedStream& stream = lane_.stream();

  const Tensor wire = ToWire(local, index);
  const bool whole = sum.cols == local.cols;
  whole ? lane_.AllReduce(Among::kAll, wire, index)
        : lane_.ReduceScatter(Among::kShardGroup, wire, index);
  const Tensor arrived =
      whole ? wire
            : wire.Cols(EvenPart(wire.cols, lane_.size(Among::kShardGroup),
                                 lane_.rank(Among::kShardGroup)));
  if (arrived.data == sum.data) return;
  stream.Begin({.name = "store", .bucket = index});
  if (first_pass_ || buckets_[index].follows < 0) {
    stream.Run(Convert{arrived, sum});
  } else {
    stream.Run(AddRows{arrived, sum});
  }
}

// Once a step, and only this rank's shard.
void BucketReducer::ReduceAcrossGroups(int index) {
  const Tensor& sum = buckets_[index].sum;
  const Tensor wire = ToWire(sum, index);
  lane_.AllReduce(Among::kReplicas, wire, index);
  if (wire.data == sum.data) return;
  lane_.stream().Begin({.name = "store", .bucket = index});
  lane_.stream().Run(Convert{wire, sum});
}

Tensor BucketReducer::ToWire(const Tensor& gradients, int index) {
  if (!options_.narrow.present() || gradients.dtype == options_.narrow.dtype)
    return gradients;
  const Tensor wire = options_.narrow.Cols({0, gradients.cols});
  lane_.stream().Begin({.name = "round", .bucket = index});
  lane_.stream().Run(Convert{gradients, wire});
  return wire;
}

void BucketReducer::AddSquares(const GradientBucket& bucket, Stream& stream) {
  for (const Tensor& part : bucket.norm_parts)
    stream.Run(Sum{.in = part, .squares = true, .total = squares_});
}

}  // namespace lockstep
