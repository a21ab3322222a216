#include "worker/engine/stores/bucket_shard.h"

#include <algorithm>
#include <span>

namespace lockstep {
namespace {

std::span<const Parameter* const> ParametersIn(const ParameterLayout& layout,
                                               Range extent) {
  const std::vector<const Parameter*>& all = layout.parameters();
  return {std::ranges::partition_point(
              all,
              [&](const Parameter* parameter) {
                return layout.ExtentOf(*parameter).end <= extent.begin;
              }),
          std::ranges::partition_point(all, [&](const Parameter* parameter) {
            return layout.ExtentOf(*parameter).begin < extent.end;
          })};
}

// The gradients that no matmul overwrites, and all padding.
std::vector<Tensor> ClearedPartsOf(const BucketShard& shard,
                                   const ParameterLayout& layout) {
  const Range extent = shard.bucket.extent;
  std::vector<Tensor> parts;
  int64_t begin = extent.begin;
  const auto clear_until = [&](int64_t end) {
    if (begin == end) return;
    parts.push_back(
        shard.gradients.local.Cols(Range{begin, end}.Shifted(-extent.begin)));
  };
  for (const Parameter* parameter : ParametersIn(layout, extent)) {
    if (!parameter->is_multiplied) continue;
    clear_until(layout.ExtentOf(*parameter).begin);
    begin = layout.ExtentOf(*parameter).begin + StoredElementsOf(*parameter);
  }
  clear_until(extent.end);
  return parts;
}

Range PartOf(Range whole, int parts, int index) {
  return EvenPart(whole.size(), parts, index).Shifted(whole.begin);
}

std::vector<Range> ShareOf(const BucketShard& shard,
                           const ParameterLayout& layout, const Workload& work,
                           int rank) {
  if (!BitsIgnoreBuckets(work) || !shard.bucket.transient)
    return {PartOf(shard.owned, work.replicas(), rank / work.shard_group)};
  // Matrix by matrix, so that the norm and a checkpoint's files are the same
  // however the matrices are grouped.
  std::vector<Range> parts;
  for (const Parameter* parameter : ParametersIn(layout, shard.owned))
    parts.push_back(PartOf(layout.ExtentOf(*parameter), work.workers, rank));
  return parts;
}

}  // namespace

std::vector<BucketShard> ShardBuckets(const Arena& arena, const Workload& work,
                                      int rank) {
  const ParameterLayout& layout = arena.plan().trained;
  std::vector<BucketShard> shards;
  for (const BucketBuffers& buffers : arena.plan().buckets) {
    const Range extent = buffers.bucket.extent;
    BucketShard& shard = shards.emplace_back(BucketShard{
        .bucket = buffers.bucket,
        .owned = PartOf(extent, work.shard_group, rank % work.shard_group)});
    const Range owned_in_bucket = shard.owned.Shifted(-extent.begin);
    shard.share = ShareOf(shard, layout, work, rank);
    shard.owned_weights = arena[buffers.weights];
    if (shard.bucket.fetched_with < 0) {
      shard.weights = arena[buffers.weights];
      shard.owned_weights = shard.weights.Cols(owned_in_bucket);
    }
    shard.state = {{kMasterWeights, buffers.master.present()
                                        ? arena[buffers.master]
                                        : shard.owned_weights}};
    for (size_t i = 0; i < buffers.rule_state.size(); ++i)
      shard.state.push_back(
          {arena.plan().rule_state_names[i], arena[buffers.rule_state[i]]});
    GradientBucket& gradients = shard.gradients;
    gradients.local = arena[buffers.gradients];
    gradients.follows = buffers.follows;
    gradients.sum = buffers.gradient_shard.present()
                        ? arena[buffers.gradient_shard]
                        : gradients.local.Cols(owned_in_bucket);
    gradients.cleared_parts = ClearedPartsOf(shard, layout);
    for (const Range part : shard.share)
      gradients.norm_parts.push_back(
          gradients.sum.Cols(part.Shifted(-shard.owned.begin)));
  }
  return shards;
}

int BucketAt(const std::vector<BucketShard>& shards, int64_t element) {
  const auto found =
      std::ranges::partition_point(shards, [&](const BucketShard& shard) {
        return shard.bucket.extent.end <= element;
      });
  return static_cast<int>(found - shards.begin());
}

std::vector<ParameterRun> RunsIn(const ParameterLayout& trained, Range extent) {
  std::vector<ParameterRun> runs;
  for (const Parameter* parameter : ParametersIn(trained, extent)) {
    const int64_t origin = trained.ExtentOf(*parameter).begin;
    const Range run =
        Intersection({origin, origin + parameter->size()}, extent);
    if (run.size() > 0) runs.push_back({parameter, run.Shifted(-origin), run});
  }
  return runs;
}

}  // namespace lockstep
