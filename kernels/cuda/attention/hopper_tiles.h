// Hopper attention's matmuls on its tiles.
#pragma once

#include "kernels/cuda/attention/fragments.h"
#include "kernels/cuda/tensor_cores/swizzled_tile.h"

namespace lockstep::cuda {

// Starts out = (64 rows of `a`, from `top`) · bᵀ.
template <typename T, int kRowsA, int kRowsB, int D>
__device__ __forceinline__ void StartProductWithTranspose(
    WarpgroupSums<kRowsB>& out, const SwizzledTile<T, kRowsA, D>& a, int top,
    const SwizzledTile<T, kRowsB, D>& b) {
  Pin(out);
  WgmmaFence();
#pragma unroll
  for (int k = 0; k < D; k += 16)
    WgmmaFromShared<T, kRowsB>(out.tiles[0][0], a.KMajor(top, k),
                               b.KMajor(0, k), k > 0);
  WgmmaCommit();
}

// Sums, rounded to T, as the left operand of a later matmul.
template <typename T, int kCols>
struct RoundedSums {
  __device__ __forceinline__ void Set(WarpgroupSums<kCols>& sums) {
#pragma unroll
    for (int k = 0; k < kCols / 16; ++k) {
      sums.template PackOperand<T>(0, k, words[k]);
      // They must be written before the matmul's fence.
#pragma unroll
      for (uint32_t& word : words[k]) PinRegister(word);
    }
  }

  uint32_t words[kCols / 16][4];
};

// Starts out += a · (the columns of `b` from `left`).
template <typename T, int kCols, int kRowsB, int D>
__device__ __forceinline__ void StartAddingProduct(
    WarpgroupSums<kCols>& out, const RoundedSums<T, kRowsB>& a,
    const SwizzledTile<T, kRowsB, D>& b, int left = 0) {
  constexpr int kStep = kCols < 128 ? kCols : 128;
  Pin(out);
  WgmmaFence();
#pragma unroll
  for (int k = 0; k < kRowsB / 16; ++k) {
#pragma unroll
    for (int col = 0; col < kCols; col += kStep)
      WgmmaFromRegisters<T, kStep>(out.tiles[0][col / 8], a.words[k],
                                   b.MnMajor(16 * k, left + col));
  }
  WgmmaCommit();
}

}  // namespace lockstep::cuda
