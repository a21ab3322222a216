#include "config/bucket_plan.h"

namespace lockstep {

std::vector<Bucket> PlanBuckets(const ParameterLayout& layout,
                                int64_t bucket_bytes) {
  std::vector<Bucket> buckets;
  bool past_blocks = false;
  for (const Parameter& parameter : layout.parameters()) {
    past_blocks = past_blocks || !parameter.is_matrix;
    const bool joins =
        !buckets.empty() && buckets.back().decays == parameter.is_matrix &&
        (past_blocks || buckets.back().extent.size() * 4 < bucket_bytes);
    if (joins) {
      buckets.back().extent.end = parameter.extent.end;
    } else {
      buckets.push_back({.extent = parameter.extent,
                         .decays = parameter.is_matrix,
                         .brief = !past_blocks});
    }
  }
  return buckets;
}

}  // namespace lockstep
