// Our own attention kernels. Each Run function queues an op that has passed
// CheckOp. All keep `log_sum_exp` as [token, head].
#pragma once

#include <algorithm>

#include "kernels/cuda/cuda_ops.h"

namespace lockstep::cuda {

// How far back the window lets a query see.
inline int ReachOf(const AttentionForward& op) {
  return static_cast<int>(op.window > 0 ? std::min(op.window - 1, op.q.rows)
                                        : op.q.rows);
}

// The earliest key that a query sees. It never falls as the query rises.
constexpr int FirstKeyOf(int query, int position, int reach) {
  return query - std::min(position, reach);
}

// The kernels on Tensor Cores keep a list of their tiles in the queue's scratch
// memory, after this many bytes. That limits the tokens of one op.
inline constexpr int64_t kScratchLeftToCallers = 1 << 20;
inline constexpr int64_t kMostFlashTokens = 1 << 22;

// Whether Tensor Cores can take the op: 16-bit types, and aligned heads.
bool SuitsTensorCores(const AttentionForward& op);
bool SuitsTensorCores(const AttentionBackward& op);

// The same, with heads no wider than this.
inline constexpr int64_t kMostFlashHeadSize = 256;
inline bool FlashSupports(const AttentionForward& op) {
  return op.head_size <= kMostFlashHeadSize && SuitsTensorCores(op);
}
inline bool FlashSupports(const AttentionBackward& op) {
  return op.forward.head_size <= kMostFlashHeadSize && SuitsTensorCores(op);
}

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

// The same in five matmuls where RunHopper takes seven. It leaves to RunHopper
// the ops that it has no room for.
cudaError_t RunHopperFused(const AttentionBackward& op, const Queue& queue);

// On mma.sync, for wider heads that SuitsTensorCores.
cudaError_t RunWide(const AttentionForward& op, const Queue& queue);
cudaError_t RunWide(const AttentionBackward& op, const Queue& queue);

// In FP32 arithmetic, for every op.
cudaError_t RunPlain(const AttentionForward& op, const Queue& queue);
cudaError_t RunPlain(const AttentionBackward& op, const Queue& queue);

}  // namespace lockstep::cuda
