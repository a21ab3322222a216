// CrossEntropy's cap on logits. The whole grid agrees on whether there is one,
// so a model without it pays only a branch for each vector.
#pragma once

#include "kernels/cuda/vectors.h"

namespace lockstep::cuda {

struct LogitCap {
  static LogitCap Of(float cap) { return {cap, cap > 0 ? 1 / cap : 0}; }

  template <int V>
  __device__ __forceinline__ Floats<V> Apply(Floats<V> logits) const {
    if (cap == 0) return logits;
#pragma unroll
    for (int i = 0; i < V; ++i) logits[i] = cap * tanhf(logits[i] * inverse);
    return logits;
  }

  // Turns the gradient of the `capped` logits into that of the raw ones. A zero
  // stays zero even for padding, which may hold anything.
  template <int V>
  __device__ __forceinline__ Floats<V> PassBack(Floats<V> gradient,
                                                const Floats<V>& capped) const {
    if (cap == 0) return gradient;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const float tanh = capped[i] * inverse;
      gradient[i] *= fmaxf(0, 1 - tanh * tanh);
    }
    return gradient;
  }

  float cap;  // 0 for none.
  float inverse;
};

}  // namespace lockstep::cuda
