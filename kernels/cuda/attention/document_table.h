// A micro-batch's documents, as cuDNN wants packed data described. It is made
// on the device from the positions, so that a captured step follows each batch.
#pragma once

#include <array>

#include "kernels/cuda/cuda_ops.h"

namespace lockstep::cuda {

// A plan has a fixed number of slots. Spare ones hold empty documents, and
// documents that find none are left to RunFlash. Documents of one token take no
// slot, since each token that pads a sequence is one; RunLoneTokens does them.
struct DocumentTable {
  static constexpr int kMostSlots = 4096;
  static constexpr int kMostMatrices = 9;

  // Each array starts on a multiple of 16 bytes, as cuDNN assumes.
  int64_t offsets[kMostMatrices]
                 [kMostSlots + 2];  // Of each start, in elements.
  int32_t lengths[kMostSlots];
  // The tokens that RunFlash may skip.
  int32_t done_tokens;
};

// `table` is on the device. It gets offsets into matrices with these strides.
cudaError_t FillDocumentTable(
    const Tensor& positions, int slots,
    const std::array<int64_t, DocumentTable::kMostMatrices>& strides,
    DocumentTable* table, const Queue& queue);

// Attention for the tokens that are alone in their documents, for ops that
// FlashSupports.
cudaError_t RunLoneTokens(const AttentionForward& op, const Queue& queue);
cudaError_t RunLoneTokens(const AttentionBackward& op, const Queue& queue);

}  // namespace lockstep::cuda
