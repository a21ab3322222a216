// Ops that no layer uses yet, and whose kernels are still to come.
#include <cstdlib>

#include "kernels/cuda/cuda_ops.h"

namespace lockstep::cuda {

cudaError_t Run(const GroupedMatMul&, const Queue&) {
  return cudaErrorNotSupported;
}
cudaError_t Run(const GroupedWeightGradient&, const Queue&) {
  return cudaErrorNotSupported;
}

}  // namespace lockstep::cuda
