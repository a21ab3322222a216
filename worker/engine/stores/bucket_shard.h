#pragma once

#include <vector>

#include "comm/bucket_reducer.h"
#include "worker/engine/arena.h"

namespace lockstep {

// Checkpoints store each tensor under its name.
struct NamedTensor {
  const char* name;
  Tensor tensor;
};
inline constexpr const char* kMasterWeights = "master";

// One bucket's buffers on one rank. Ranges are in the trained layout's
// elements.
struct BucketShard {
  const Tensor& master() const { return state.front().tensor; }

  Bucket bucket;
  // What this rank updates: its shard if the optimizer is sharded, otherwise
  // all.
  Range owned;
  // Its 1/W of the bucket, within `owned`, which it adds to the norm and saves.
  std::vector<Range> share;

  Tensor weights;  // The whole bucket; absent if it is fetched with its block.
  GradientBucket gradients;
  // These cover `owned`, as does gradients.sum.
  Tensor owned_weights;
  // The master weights, which may be `owned_weights`, and then what the update
  // rule declares.
  std::vector<NamedTensor> state;
};

// Whether every choice of buckets gives the same bits. Among more than two
// ranks, an element's place in its bucket sets the order of its sum. Sharded,
// it also sets which rank adds it to the norm.
inline bool BitsIgnoreBuckets(const Workload& work) {
  return work.workers == 2 && !work.shard_optimizer;
}

std::vector<BucketShard> ShardBuckets(const Arena& arena, const Workload& work,
                                      int rank);

// The index of the bucket that holds an element.
int BucketAt(const std::vector<BucketShard>& shards, int64_t element);

// Some of one parameter's elements, with no padding.
struct ParameterRun {
  const Parameter* parameter;
  Range elements;  // From the parameter's start.
  Range extent;    // In the layout.
};

std::vector<ParameterRun> RunsIn(const ParameterLayout& trained, Range extent);

}  // namespace lockstep
