// In place of cudnn_attention.cc, where the build has no cuDNN.
#include "kernels/cuda/attention_engine.h"

namespace lockstep::cuda {

absl::StatusOr<std::unique_ptr<AttentionEngine>> CreateCudnnAttention(
    Device& /*device*/) {
  return FailedPrecondition("this Lockstep was built without cuDNN");
}

}  // namespace lockstep::cuda
