// Filling a rank's stores a piece at a time, so that no host holds a whole
// model. Both functions wait until the values are on the device.
#pragma once

#include "worker/engine/parameter_source.h"
#include "worker/engine/stores/bucket_shard.h"

namespace lockstep {

// Each target holds the layout's elements in its extent.
struct UploadTarget {
  Range extent;
  Tensor flat;
};

absl::Status UploadTrained(const ParameterSource& source,
                           const ParameterLayout& trained,
                           const std::vector<UploadTarget>& targets,
                           Stream& stream);

// All that this rank keeps, quantized where it should be.
absl::Status UploadFrozen(const ParameterSource& source, const Arena& arena,
                          const Workload& work, int rank, Stream& stream);

}  // namespace lockstep
