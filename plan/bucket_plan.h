#pragma once

#include <cstdint>
#include <vector>

#include "plan/parameter_layout.h"
#include "plan/workload.h"

namespace lockstep {

// A run of whole parameters that is reduced, updated and gathered as one.
struct Bucket {
  Range extent;
  // Vectors have no weight decay, so no bucket holds matrices too.
  bool holds_vectors = false;
  // Backward writes it only from its first parameter to its last, so its memory
  // can then serve another. The vectors and a tied embedding take the whole
  // pass.
  bool transient = false;
  // With sharded weights, the one block that it is fetched with; otherwise -1.
  int fetched_with = -1;
};

// In the order that backward finishes them, so the transient ones come first. A
// bucket closes once its gradients would reach work.bucket_bytes in FP32, or
// sooner near the end of backward, where little is left to hide it behind. With
// 0 the size depends on the layout alone.
std::vector<Bucket> PlanBuckets(const ParameterLayout& trained,
                                const Workload& work);

// Where a transient bucket lies while gradients are sharded.
struct RingSlot {
  int64_t first_element = 0;
  // The latest bucket, of this pass or the last, that used any of that memory.
  int follows = 0;
};

// One for each transient bucket. They go round a buffer that holds the largest
// twice, so that backward can fill some while others travel.
std::vector<RingSlot> PlanRing(const std::vector<Bucket>& buckets);

}  // namespace lockstep
