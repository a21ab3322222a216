// The experts' groups of rows and stacks of matrices, as a kernel sees them.
#pragma once

#include "kernels/cuda/vectors.h"

namespace lockstep::cuda {

__device__ __forceinline__ Range RowsOfExpert(const int32_t* ends,
                                              int64_t expert) {
  return {expert == 0 ? 0 : Load(ends + expert - 1), Load(ends + expert)};
}

// The whole stack with its gaps, in which matrix i starts at row i · spacing.
inline Tensor AllRowsOf(const TensorStack& stack) {
  return stack.first.Rows(
      {0, (stack.count - 1) * stack.spacing + stack.first.rows});
}

}  // namespace lockstep::cuda
