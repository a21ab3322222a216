// Runs a grouped matmul on one kernel, at the op's own shapes, strides and
// alignments, with groups that are uneven and some that are empty. The op's own
// memory is not touched. If the GPU has no room for all its experts, a few
// stand for them.
#pragma once

#include "kernels/cuda/trial_bench.h"

namespace lockstep {

// Each group must give sums that are known, exactly, and an epilogue must agree
// with its own pass. Errors: DATA_LOSS if it is wrong, naming an element.
absl::Status CheckGrouped(cuda::CudaDevice& device, cuda::TrialBench& bench,
                          const cuda::GroupedOp& op,
                          cuda::GroupedKernel kernel);

// Whether `kernel` beats `other` by more than the timer's noise, on random
// values. It logs both times.
absl::StatusOr<bool> IsFaster(cuda::CudaDevice& device,
                              const cuda::GroupedOp& op,
                              cuda::GroupedKernel kernel,
                              cuda::GroupedKernel other);

}  // namespace lockstep
