// Scenarios for the matmuls that have a gated activation as their epilogue.
#pragma once

#include "kernels/selftest/workbench.h"

namespace lockstep {

struct GatedShape {
  int64_t tokens;
  int64_t width;  // Each matmul's K.
  int64_t mlp_width;
};

// The deviation of an activation's inputs: enough to pass any limits.
constexpr double SpreadFor(Activation activation) {
  return activation == Activation::kClampedSwiGlu ? 5 : 1;
}

// Forward, and backward with the activation made again and without.
Scenario GatedMatMuls(DType compute, Activation activation,
                      const GatedShape& shape);

// Forward and backward, from FP8 to FP8. Sizes are multiples of 16.
Scenario GatedMatMulsInFp8(const GatedShape& shape);

}  // namespace lockstep
