#pragma once

#include "base/status.h"

namespace lockstep {

// Prints the delta rule's time in BF16 on the first GPU, on Tensor Cores and as
// the plain recurrence. It fails if they disagree.
absl::Status MeasureDeltaRule(bool toy);

}  // namespace lockstep
