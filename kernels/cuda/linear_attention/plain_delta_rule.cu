#include "kernels/cuda/cuda_ops.h"

namespace lockstep::cuda {

// Not written yet.
cudaError_t Run(const ConvolutionForward&, const Queue&) {
  return cudaErrorNotSupported;
}
cudaError_t Run(const ConvolutionBackward&, const Queue&) {
  return cudaErrorNotSupported;
}
cudaError_t Run(const DeltaGatesForward&, const Queue&) {
  return cudaErrorNotSupported;
}
cudaError_t Run(const DeltaGatesBackward&, const Queue&) {
  return cudaErrorNotSupported;
}
cudaError_t Run(const DeltaRuleForward&, const Queue&) {
  return cudaErrorNotSupported;
}
cudaError_t Run(const DeltaRuleBackward&, const Queue&) {
  return cudaErrorNotSupported;
}
cudaError_t Run(const GateForward&, const Queue&) {
  return cudaErrorNotSupported;
}
cudaError_t Run(const GateBackward&, const Queue&) {
  return cudaErrorNotSupported;
}

}  // namespace lockstep::cuda
