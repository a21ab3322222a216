#pragma once

#include <cstdint>
#include <vector>

#include "config/parameter_layout.h"

namespace lockstep {

// A run of whole parameters that is reduced, updated and gathered as one.
struct Bucket {
  Range extent;
  // Matrices have weight decay and vectors do not, so no bucket holds both.
  bool decays = false;
  // Backward writes it only from its first parameter to its last, so its memory
  // can then serve another. The vectors and a tied embedding take the whole
  // pass.
  bool brief = false;
};

// In the order that backward finishes them. A bucket closes once its FP32
// gradients reach `bucket_bytes`.
std::vector<Bucket> PlanBuckets(const ParameterLayout& layout,
                                int64_t bucket_bytes);

}  // namespace lockstep
