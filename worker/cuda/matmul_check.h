// Whether a candidate for a kind of matmul gives the right result, at the
// kind's own shapes, strides and alignments.
#pragma once

#include "kernels/cuda/trial_bench.h"

namespace lockstep {

// A plain matmul must give sums that are known, exactly. A fused epilogue must
// agree with running it apart. `op`'s own memory is not touched. Errors:
// DATA_LOSS if it is wrong, naming an element.
absl::Status CheckMatMul(cuda::CudaDevice& device, cuda::TrialBench& bench,
                         const MatMul& op, int candidate);

}  // namespace lockstep
