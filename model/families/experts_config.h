// What the families with experts share.
#pragma once

#include "model/family.h"

namespace lockstep {

// What transformers assumes for a key that is absent.
struct ExpertDefaults {
  int count = 0;
  int per_token = 0;
  int shared_width = 0;  // 0 for a family with no shared expert.
  const char* per_token_key = "num_experts_per_tok";
};

// The number of experts, under either of its names, and how many a token picks.
v1::ModelShape::Experts& ReadExperts(const ConfigKeys& keys,
                                     const ExpertDefaults& defaults,
                                     v1::ModelShape& shape);

}  // namespace lockstep
