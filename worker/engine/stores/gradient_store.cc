#include "worker/engine/stores/gradient_store.h"

namespace lockstep {
namespace {

std::vector<GradientBucket> GradientsOf(
    const std::vector<BucketShard>& shards) {
  std::vector<GradientBucket> buckets;
  buckets.reserve(shards.size());
  for (const BucketShard& shard : shards) buckets.push_back(shard.gradients);
  return buckets;
}

}  // namespace

GradientStore::GradientStore(const Arena& arena,
                             const std::vector<BucketShard>& shards,
                             bool overlap, Stream& compute,
                             CommunicationLane& lane)
    : layout_(arena.plan().trained),
      shards_(shards),
      reducer_(lane, compute, GradientsOf(shards),
               {.overlap = overlap,
                .narrow = arena[arena.plan().narrow_gradients]}) {}

Tensor GradientStore::Gradient(const Parameter& parameter) {
  const int index = BucketOf(parameter);
  reducer_.BeforeWrite(index);
  const Tensor& bucket = shards_[index].gradients.local;
  return ViewOf(parameter,
                bucket.At(0, layout_.ExtentOf(parameter).begin -
                                 shards_[index].bucket.extent.begin),
                bucket.dtype);
}

bool GradientStore::IsFirstWrite(const Parameter& parameter) {
  return reducer_.IsFirstWrite(BucketOf(parameter), Gradient(parameter));
}

void GradientStore::Finished(const Parameter& parameter) {
  const int index = BucketOf(parameter);
  if (layout_.ExtentOf(parameter).end == shards_[index].bucket.extent.end)
    reducer_.Finished(index + 1);
}

}  // namespace lockstep
