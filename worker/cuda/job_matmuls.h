// The matmuls that a job will run, from a dry run of its trainer.
#pragma once

#include <vector>

#include "kernels/cuda/cuda_device.h"
#include "worker/backend.h"

namespace lockstep {

struct JobMatMul {
  MatMul op;  // Its tensors have only their shapes, strides and alignments.
  bool beside_collectives = false;
  // Whether a step on a full batch has it, and not only a rarer one.
  bool is_usual = false;
  std::string kind;
};

struct JobMatMuls {
  // One of each kind. The plain matmul within an op that has an epilogue comes
  // before that op.
  std::vector<JobMatMul> dense;
  // One of each kind and number of rows, a full batch's first.
  std::vector<cuda::GroupedOp> grouped;
};

// For every size of batch in `preparation`.
absl::StatusOr<JobMatMuls> MatMulsOf(const v1::ResolvedJob& job,
                                     const Preparation& preparation,
                                     cuda::CudaDevice& device);

}  // namespace lockstep
