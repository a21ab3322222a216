// Scenarios for the ops of LoRA's dropout.
#pragma once

#include "kernels/selftest/workbench.h"

namespace lockstep {

struct DropoutShape {
  std::vector<int64_t> group_rows;  // Each expert's, or one for a dense layer.
  int64_t width;
  int64_t modules;
  int64_t rank;
  float rate = 0.3F;
};

// The projection and both gradients. That of A goes into FP32 and the compute
// type, overwriting NaN and accumulating.
Scenario LoraWithDropout(DType compute, const DropoutShape& shape);

// A dense layer and experts, on the kernels that a job of this rank takes.
std::vector<Scenario> DropoutSelfTest(DType compute, int64_t rank);

}  // namespace lockstep
