// What the balance loss shares with the sort, which also counts picks.
#pragma once

#include "kernels/cuda/launch.h"

namespace lockstep::cuda {

struct TokenDocuments {
  static TokenDocuments Of(const Tensor& positions, const Tensor& targets) {
    return {positions.As<int32_t>(), targets.As<int32_t>(), positions.cols};
  }

  __device__ int64_t FirstOf(int64_t token) const {
    return token - Load(positions + token);
  }

  __device__ bool IsPadding(int64_t token) const {
    return Load(targets + token) == kIgnoredTarget && FirstOf(token) == token &&
           (token + 1 == tokens || FirstOf(token + 1) != token);
  }

  const int32_t* positions;
  const int32_t* targets;
  int64_t tokens;
};

// The part of the op that adds to `loads`.
cudaError_t AddLoads(const TallyRouting& op, const Queue& queue);

}  // namespace lockstep::cuda
