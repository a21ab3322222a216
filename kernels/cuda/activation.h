#pragma once

#include "kernels/cuda/vectors.h"
#include "kernels/ops.h"

namespace lockstep::cuda {

struct ValueAndSlope {
  float value;
  float slope;
};

// For a gated one, the function that is applied to the gate.
template <Activation kKind>
__device__ __forceinline__ ValueAndSlope Activate(float x) {
  if constexpr (kKind == Activation::kGeluErf) {
    constexpr float kRootHalf = 0.70710678118654752F;
    constexpr float kPeakDensity = 0.39894228040143268F;
    const float cdf = 0.5F + 0.5F * erff(x * kRootHalf);
    return {x * cdf, cdf + x * kPeakDensity * Exp2(-0.5F * kLog2E * x * x)};
  } else {
    // Both are x·sigmoid(u), since (1 + tanh(u/2)) / 2 = sigmoid(u).
    constexpr bool kGelu = kKind != Activation::kSwiGlu;
    constexpr float kLinear = 1.5957691216057308F;
    constexpr float kCubic = kLinear * 0.044715F;
    const float u = kGelu ? x * (kLinear + kCubic * x * x) : x;
    const float u_slope = kGelu ? kLinear + 3 * kCubic * x * x : 1;
    const float sigmoid = __fdividef(1, 1 + Exp2(-kLog2E * u));
    return {x * sigmoid, sigmoid * (1 + x * (1 - sigmoid) * u_slope)};
  }
}

}  // namespace lockstep::cuda
