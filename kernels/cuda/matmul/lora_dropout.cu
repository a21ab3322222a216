#include "kernels/cuda/cuda_ops.h"

namespace lockstep::cuda {

cudaError_t Run(const LoraProjection&, const Queue&) {
  return cudaErrorNotSupported;
}
cudaError_t Run(const LoraWeightGradient&, const Queue&) {
  return cudaErrorNotSupported;
}
cudaError_t Run(const LoraInputGradient&, const Queue&) {
  return cudaErrorNotSupported;
}

}  // namespace lockstep::cuda
