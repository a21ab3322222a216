// Our own attention kernels. Each Run function queues an op that has passed
// CheckOp. All keep `log_sum_exp` as [token, head].
#pragma once

#include "kernels/cuda/cuda_ops.h"

namespace lockstep::cuda {

// Whether Tensor Cores can take the op: 16-bit types, and aligned heads.
bool FlashSupports(const AttentionForward& op);
bool FlashSupports(const AttentionBackward& op);

// Every tile of the flash kernels divides it.
inline constexpr int kFlashTileTokens = 128;

// On mma.sync, for ops that FlashSupports. `done_tokens`, if given, is a number
// on the device, and the results for tokens before it are left alone. It is a
// multiple of kFlashTileTokens, or else all the tokens.
cudaError_t RunFlash(const AttentionForward& op, const Queue& queue,
                     const int32_t* done_tokens = nullptr);
cudaError_t RunFlash(const AttentionBackward& op, const Queue& queue,
                     const int32_t* done_tokens = nullptr);

// On wgmma and TMA, for the same ops, on sm_90 alone.
cudaError_t RunHopper(const AttentionForward& op, const Queue& queue);
cudaError_t RunHopper(const AttentionBackward& op, const Queue& queue);

// In FP32 arithmetic, for every op.
cudaError_t RunPlain(const AttentionForward& op, const Queue& queue);
cudaError_t RunPlain(const AttentionBackward& op, const Queue& queue);

}  // namespace lockstep::cuda
