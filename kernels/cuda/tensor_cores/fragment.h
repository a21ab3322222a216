// Matrices in a warp's registers, which mma.sync and wgmma lay out alike.
#pragma once

#include "kernels/cuda/reduce.h"

namespace lockstep::cuda {

// The elements of one 16-byte access.
inline constexpr int kChunk = 8;
// The lanes that share a fragment's rows.
inline constexpr int kQuad = 4;

__device__ __forceinline__ int Lane() {
  return static_cast<int>(threadIdx.x % kWarpSize);
}
__device__ __forceinline__ int Warp() {
  return static_cast<int>(threadIdx.x / kWarpSize);
}

// A warp's FP32 matrix of kRows x kCols. A lane holds kRows / 8 rows, 8 apart,
// and of each two columns in every 8.
template <int kRows, int kCols>
struct Fragment {
  static constexpr int kOwnRows = kRows / 8;
  static constexpr int kOwnCols = kCols / kQuad;

  // Where a lane's r-th row and c-th column are in the matrix.
  static __device__ int Row(int r) { return 8 * r + Lane() / kQuad; }
  static __device__ int Col(int c) {
    return c / 2 * 8 + Lane() % kQuad * 2 + c % 2;
  }

  __device__ float& operator()(int r, int c) {
    return tiles[r / 2][c / 2][r % 2 * 2 + c % 2];
  }

  // Calls function(r, c, element).
  template <typename Function>
  __device__ __forceinline__ void ForEach(Function function) {
#pragma unroll
    for (int c = 0; c < kOwnCols; ++c) {
#pragma unroll
      for (int r = 0; r < kOwnRows; ++r) function(r, c, (*this)(r, c));
    }
  }

  // The 16 x 16 block (m, k), rounded, as a matmul's left operand. That is laid
  // out as a result is, so it never leaves the lane's registers.
  template <typename T>
  __device__ __forceinline__ void PackOperand(int m, int k,
                                              uint32_t (&words)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int r = 2 * m + i % 2;
      const int c = 4 * k + i / 2 * 2;
      words[i] = PackPair<T>((*this)(r, c), (*this)(r, c + 1));
    }
  }

  float tiles[kRows / 16][kCols / 8][4] = {};
};

// Among four lanes, the i-th gives word j to the j-th, which keeps it as its
// word i.
__device__ __forceinline__ void TransposeInQuad(uint32_t (&words)[kQuad],
                                                int lanes_apart = 1) {
#pragma unroll
  for (int bit = 1; bit < kQuad; bit *= 2) {
    const bool upper = (Lane() & bit * lanes_apart) != 0;
#pragma unroll
    for (int low = 0; low < kQuad; ++low) {
      if ((low & bit) != 0) continue;
      const uint32_t got =
          FromLane(upper ? words[low] : words[low + bit], bit * lanes_apart);
      words[low] = upper ? got : words[low];
      words[low + bit] = upper ? words[low + bit] : got;
    }
  }
}

// A quad trades its sums so that its i-th lane has chunk `first_chunk` + i of
// their `r`-th row, times `factor`.
template <typename T, int kRows, int kCols>
__device__ __forceinline__ Stored<T, kChunk> CollectChunk(
    Fragment<kRows, kCols>& sums, int r, int first_chunk, float factor) {
  Stored<T, kChunk> stored;
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    const int c = 2 * (first_chunk + i);
    stored.words[i] = PackPair<T>(sums(r, c) * factor, sums(r, c + 1) * factor);
  }
  TransposeInQuad(stored.words);
  return stored;
}

// Of four neighbouring quads, the i-th gives its Fp8Patch's row j to the j-th,
// which keeps it as its row i.
template <typename Patch>
__device__ __forceinline__ void TradeRowsBetweenQuads(Patch& patch) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint32_t words[kQuad];
#pragma unroll
    for (int r = 0; r < kQuad; ++r) words[r] = patch.Word(r, half);
    TransposeInQuad(words, /*lanes_apart=*/kQuad);
#pragma unroll
    for (int r = 0; r < kQuad; ++r) patch.Word(r, half) = words[r];
  }
}

}  // namespace lockstep::cuda
