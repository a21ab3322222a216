// Our own matmul for sm_90. It exists for its gated epilogues, which apart are
// a step's largest passes over memory, and for groups of rows that only the
// device knows. cuBLASLt has neither.
#pragma once

#include <vector>

#include "kernels/cuda/cuda_ops.h"

namespace lockstep::cuda {

// Whether RunHopper takes the op: a gated epilogue on aligned 16-bit or FP8
// operands, laid out as an MLP's are, with no bias.
bool HopperSupports(const MatMul& op);
// Aligned 16-bit operands. With an epilogue, they are laid out as an MLP's are.
bool HopperSupports(const GroupedMatMul& op);

cudaError_t RunHopper(const MatMul& op, const Queue& queue);
cudaError_t RunHopper(const GroupedMatMul& op, const Queue& queue);

// How many tiles each multiprocessor that it may use takes. All tiles cost the
// same.
std::vector<int64_t> HopperTilesByBlock(const MatMul& op, const Queue& queue);

}  // namespace lockstep::cuda
