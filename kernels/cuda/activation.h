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
  } else if constexpr (kKind == Activation::kClampedSwiGlu) {
    // A comparison keeps a NaN, which fminf would drop.
    const bool clamped = x > kSwiGluLimit;
    const float gate = clamped ? kSwiGluLimit : x;
    const float u = kSwiGluAlpha * gate;
    const float sigmoid = __fdividef(1, 1 + Exp2(-kLog2E * u));
    return {gate * sigmoid, clamped ? 0 : sigmoid * (1 + u * (1 - sigmoid))};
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

// What Activate's value is multiplied by, and its slope in `up`.
template <Activation kKind>
__device__ __forceinline__ ValueAndSlope UpFactor(float up) {
  if constexpr (kKind == Activation::kClampedSwiGlu) {
    // Early returns would compile to a branch for each element.
    const bool clamped = fabsf(up) > kSwiGluLimit;
    return {1 + (clamped ? copysignf(kSwiGluLimit, up) : up),
            clamped ? 0.0F : 1.0F};
  } else {
    constexpr bool kGated = IsGated(kKind);
    return {kGated ? up : 1, 1};
  }
}

template <int V>
struct ActivationGradients {
  Floats<V> d_x;
  Floats<V> d_up;
  Floats<V> out;  // The forward result again.
};

// `x` is the gate, if it is gated. If not, `up` is ignored.
template <Activation kKind, int V>
__device__ __forceinline__ ActivationGradients<V> GradientsOf(
    const Floats<V>& x, const Floats<V>& up, const Floats<V>& d_out) {
  ActivationGradients<V> all;
#pragma unroll
  for (int i = 0; i < V; ++i) {
    const auto [value, slope] = Activate<kKind>(x[i]);
    const auto [factor, up_slope] = UpFactor<kKind>(up[i]);
    all.d_x[i] = d_out[i] * factor * slope;
    all.d_up[i] = d_out[i] * value * up_slope;
    all.out[i] = value * factor;
  }
  return all;
}

}  // namespace lockstep::cuda
