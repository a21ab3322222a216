#pragma once

#include "kernels/cuda/cuda_device.h"

namespace lockstep::cuda {

// A micro-batch of whole documents, with q, k and v side by side in one matrix.
struct AttentionShape {
  DType dtype = DType::kBF16;
  int64_t sequences = 0;
  int64_t length = 0;
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t head_size = 0;
  int64_t window = 0;
};

// For forward and backward together.
struct AttentionTimes {
  double builtin_seconds = 0;
  double rival_seconds = 0;
};

// Runs our kernels and the rival on the same random inputs. It fails, saying
// why, if the rival refuses them, disagrees, or does not repeat its own bits.
// None of those harms the device.
absl::StatusOr<AttentionTimes> TryAttention(CudaDevice& device,
                                            AttentionEngine& rival,
                                            const AttentionShape& shape);

}  // namespace lockstep::cuda
