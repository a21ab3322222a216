#pragma once

#include <vector>

#include "comm/bucket_reducer.h"
#include "config/bucket_plan.h"
#include "worker/arena.h"

namespace lockstep {

// One bucket's buffers on one rank. Ranges are in the layout's elements.
struct BucketShard {
  Bucket bucket;
  // This rank's 1/W of the bucket, whose norm it measures and which it saves.
  Range share;
  // What it updates: its share if the optimizer is sharded, otherwise all.
  Range owned;
  Tensor weights;  // The whole bucket.
  GradientBucket gradients;
  // These three cover `owned`, as does gradients.sum.
  Tensor master;
  Tensor moment1;
  Tensor moment2;

  Tensor OwnedWeights() const {
    return weights.Cols(owned.Shifted(-bucket.extent.begin));
  }
  Tensor ShareOf(const Tensor& over_owned) const {
    return over_owned.Cols(share.Shifted(-owned.begin));
  }
};

// Cuts the arena's flat buffers into buckets, as `work` shards them.
std::vector<BucketShard> ShardParameters(const ParameterLayout& layout,
                                         const Workload& work,
                                         const Arena& arena, int rank);

}  // namespace lockstep
