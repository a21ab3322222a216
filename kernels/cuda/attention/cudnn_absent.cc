// In place of cudnn_plan.cc, where the build has no cuDNN.
#include "kernels/cuda/attention/cudnn_plan.h"
#include "kernels/cuda/attention/engine.h"

namespace lockstep::cuda {

AttentionCandidate CudnnAttention() {
  return {
      .name = "cudnn",
      .create = [](CudaDevice& /*device*/, const AttentionNeeds& /*needs*/) {
        return FailedPrecondition("this Lockstep was built without cuDNN");
      }};
}

std::string CudnnVersion() { return "none"; }

}  // namespace lockstep::cuda
