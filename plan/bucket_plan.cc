#include "plan/bucket_plan.h"

#include <algorithm>

namespace lockstep {
namespace {

// Small enough that the first bucket leaves early in backward, and large enough
// that a collective's latency is a small part of its time.
int64_t DefaultBucketBytes(int64_t transient_elements) {
  constexpr int64_t kBuckets = 16;
  return std::clamp<int64_t>(transient_elements * 4 / kBuckets, 256 << 10,
                             25 << 20);
}

// Every tile writes all of its branch's gradients, so those cannot take turns
// in the ring.
bool AreWrittenTogether(const Parameter& a, const Parameter& b,
                        const Workload& work) {
  return work.tiles() && work.shard_gradients && a.tokenwise_branch >= 0 &&
         a.tokenwise_branch == b.tokenwise_branch && a.block == b.block &&
         a.has_transient_gradient() && b.has_transient_gradient();
}

}  // namespace

std::vector<Bucket> PlanBuckets(const ParameterLayout& trained,
                                const Workload& work) {
  int64_t transient_end = 0;
  for (const Parameter* parameter : trained.parameters()) {
    if (parameter->has_transient_gradient())
      transient_end = trained.ExtentOf(*parameter).end;
  }
  int64_t bucket_bytes = work.bucket_bytes > 0
                             ? work.bucket_bytes
                             : DefaultBucketBytes(transient_end);
  // A lone rank's buckets only pace its norm, and a CPU's cache holds about one
  // matrix. On a GPU each would cost launches.
  if (work.workers == 1 && !work.on_gpu) bucket_bytes = 1;
  const auto can_join = [&](const Bucket& bucket, const Bucket& next) {
    if (bucket.holds_vectors != next.holds_vectors ||
        bucket.transient != next.transient ||
        bucket.fetched_with != next.fetched_with)
      return false;
    // A transient bucket is no larger than all that backward computes after it.
    return !bucket.transient || (bucket.extent.size() * 4 < bucket_bytes &&
                                 next.extent.end - bucket.extent.begin <=
                                     transient_end - next.extent.end);
  };
  std::vector<Bucket> buckets;
  const Parameter* previous = nullptr;
  for (const Parameter* parameter : trained.parameters()) {
    const Bucket next{
        .extent = trained.ExtentOf(*parameter),
        .holds_vectors = parameter->is_vector(),
        .transient = parameter->has_transient_gradient(),
        .fetched_with = work.shard_weights && IsFetchedWithBlock(*parameter)
                            ? parameter->block
                            : -1};
    if (previous != nullptr &&
        (can_join(buckets.back(), next) ||
         AreWrittenTogether(*previous, *parameter, work))) {
      buckets.back().extent.end = next.extent.end;
    } else {
      buckets.push_back(next);
    }
    previous = parameter;
  }
  return buckets;
}

std::vector<RingSlot> PlanRing(const std::vector<Bucket>& buckets) {
  int64_t largest = 0;
  for (const Bucket& bucket : buckets) {
    if (bucket.transient) largest = std::max(largest, bucket.extent.size());
  }
  std::vector<Range> places;
  int64_t next = 0;
  for (const Bucket& bucket : buckets) {
    if (!bucket.transient) break;
    if (next + bucket.extent.size() > 2 * largest) next = 0;
    // Too near the start, it would wait for the bucket just before it.
    if (!places.empty() && next == 0 &&
        places.back().begin < bucket.extent.size())
      places.back() = places.back().Shifted(2 * largest - places.back().end);
    places.push_back({next, next + bucket.extent.size()});
    next = places.back().end;
  }
  const auto count = static_cast<int>(places.size());
  std::vector<RingSlot> slots;
  for (int i = 0; i < count; ++i) {
    int earlier = i;
    do {
      earlier = (earlier + count - 1) % count;
    } while (Intersection(places[earlier], places[i]).size() == 0);
    slots.push_back({places[i].begin, earlier});
  }
  return slots;
}

}  // namespace lockstep
