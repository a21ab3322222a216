// The grouped matmuls on mma.sync. Run() in cuda_ops.h is the plain kernel,
// which takes every op, and hopper_matmul.h has a third.
#pragma once

#include "kernels/cuda/cuda_ops.h"

namespace lockstep::cuda {

// Both need 16-bit operands whose rows are multiples of 16 bytes apart. A
// gradient's may start and end at any column.
bool MmaSupports(const GroupedMatMul& op);
bool MmaSupports(const GroupedWeightGradient& op);

// An epilogue runs as a pass of its own.
cudaError_t RunMma(const GroupedMatMul& op, const Queue& queue);
cudaError_t RunMma(const GroupedWeightGradient& op, const Queue& queue);

// The side of the tiles that RunMma takes, which is one of these.
inline constexpr int kSmallMmaSide = 64;
inline constexpr int kLargeMmaSide = 128;
int MmaTileSide(const GroupedMatMul& op);
int MmaTileSide(const GroupedWeightGradient& op);

}  // namespace lockstep::cuda
