// Ops that no layer uses yet, and whose kernels are still to come.
#include <cstdlib>

#include "kernels/cuda/cuda_ops.h"

namespace lockstep::cuda {

cudaError_t Run(const ApplySinks&, const Queue&) {
  return cudaErrorNotSupported;
}
cudaError_t Run(const SinkGradient&, const Queue&) {
  return cudaErrorNotSupported;
}
cudaError_t Run(const RouteTokens&, const Queue&) {
  return cudaErrorNotSupported;
}
cudaError_t Run(const RouteTokensBackward&, const Queue&) {
  return cudaErrorNotSupported;
}
cudaError_t Run(const SortPicks&, const Queue&) {
  return cudaErrorNotSupported;
}
cudaError_t Run(const CombineExperts&, const Queue&) {
  return cudaErrorNotSupported;
}
cudaError_t Run(const CombineExpertsBackward&, const Queue&) {
  return cudaErrorNotSupported;
}
cudaError_t Run(const TallyRouting&, const Queue&) {
  return cudaErrorNotSupported;
}
cudaError_t Run(const BalanceLoss&, const Queue&) {
  return cudaErrorNotSupported;
}
cudaError_t Run(const GroupedAddRows&, const Queue&) {
  return cudaErrorNotSupported;
}
cudaError_t Run(const CopyStack&, const Queue&) {
  return cudaErrorNotSupported;
}
cudaError_t Run(const DequantizeStack&, const Queue&) {
  return cudaErrorNotSupported;
}

}  // namespace lockstep::cuda
