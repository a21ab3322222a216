// What the built-in flash attention is made of: tiles in shared memory, and the
// two mma.sync matmuls that read them. A block takes one piece of its Schedule,
// and the GPU starts blocks in the order of their numbers as room comes free.
#pragma once

#include "kernels/cuda/attention/fragments.h"

namespace lockstep::cuda {

inline constexpr int kFlashWarps = 4;
inline constexpr int kFlashThreads = kFlashWarps * kWarpSize;

// kRows tokens of a head, padded with zeros to D columns. The chunks of each
// row are permuted so that any eight rows of a column lie in different banks.
// The widest are a chunk longer instead, which takes fewer registers to
// address.
template <typename T, int kRows, int D>
struct Tile {
  static constexpr int kChunks = D / kChunk;
  static constexpr bool kPermuted = D <= kMostFlashHeadSize;
  static constexpr int kPitch = kPermuted ? kChunks : kChunks + 1;

  __device__ Stored<T, kChunk>& At(int row, int chunk) {
    return chunks[row][kPermuted ? chunk ^ (row % 8) : chunk];
  }

  // The block starts to copy the tokens from `first` on.
  template <int kThreads = kFlashThreads>
  __device__ __forceinline__ void Fetch(const Head<T>& head, int first) {
    constexpr int kRowsAtOnce = kThreads / kChunks;
    const auto chunk = static_cast<int>(threadIdx.x % kChunks);
    const auto top = static_cast<int>(threadIdx.x / kChunks);
    const T* from = head.matrix.At(first + top, chunk * kChunk);
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsAtOnce) {
      const bool valid = head.Has(first + top + row, chunk);
      CopyAsync(&At(top + row % 8, chunk) + row / 8 * 8 * kPitch,
                valid ? from : head.matrix.data, valid);
      from += kRowsAtOnce * head.matrix.stride;
    }
  }

  // Stores a warp's result as the tokens from `first` + `top` on, and the
  // columns from `left` on. It passes through the warp's own rows of the tile,
  // so that it leaves in whole chunks.
  template <int kWarpRows, int kCols>
  __device__ __forceinline__ void Deliver(Fragment<kWarpRows, kCols>& result,
                                          int top, const Head<T>& head,
                                          int first, int left = 0) {
    constexpr int kRowChunks = kCols / kChunk;
    __syncwarp();
    result.ForEach([&](int r, int c, float value) {
      if (c % 2 != 0) return;
      At(top + result.Row(r), c / 2).words[Lane() % kQuad] =
          PackPair<T>(value, result(r, c + 1));
    });
    __syncwarp();
    const int chunk = Lane() % kRowChunks;
#pragma unroll
    for (int i = 0; i < kWarpRows; i += kWarpSize / kRowChunks) {
      const int row = top + i + Lane() / kRowChunks;
      if (!head.Has(first + row, left / kChunk + chunk)) continue;
      Store(reinterpret_cast<Stored<T, kChunk>*>(
                head.matrix.At(first + row, left + chunk * kChunk)),
            At(row, chunk));
    }
  }

  Stored<T, kChunk> chunks[kRows][kPitch];
};

// out += (the warp's rows of `a`, from `top`) · bᵀ
template <typename T, int kWarpRows, int kRowsA, int kRowsB, int D>
__device__ __forceinline__ void AddProductWithTranspose(
    Fragment<kWarpRows, kRowsB>& out, Tile<T, kRowsA, D>& a, int top,
    Tile<T, kRowsB, D>& b) {
  constexpr int kChunks = D / kChunk;
#pragma unroll
  for (int chunk = 0; chunk < kChunks; chunk += 2) {
    const auto* a_row = &a.At(top + Lane() % 16, chunk + Lane() / 16);
    const auto* b_row =
        &b.At(Lane() / 16 * 8 + Lane() % 8, chunk + Lane() / 8 % 2);
    uint32_t left[kWarpRows / 16][4];
#pragma unroll
    for (int m = 0; m < kWarpRows / 16; ++m)
      LoadMatrices(left[m], a_row + 16 * m * kChunks);
#pragma unroll
    for (int n = 0; n < kRowsB / 16; ++n) {
      uint32_t right[4];
      LoadMatrices(right, b_row + 16 * n * kChunks);
#pragma unroll
      for (int m = 0; m < kWarpRows / 16; ++m) {
        Mma<T>(out.tiles[m][2 * n], left[m], right[0], right[1]);
        Mma<T>(out.tiles[m][2 * n + 1], left[m], right[2], right[3]);
      }
    }
  }
}

// out += a · (the columns of `b` from `first_col`), with `a` rounded to T.
template <typename T, int kWarpRows, int kCols, int kRowsB, int D>
__device__ __forceinline__ void AddProduct(Fragment<kWarpRows, kCols>& out,
                                           Fragment<kWarpRows, kRowsB>& a,
                                           Tile<T, kRowsB, D>& b,
                                           int first_col = 0) {
  constexpr int kPitch = Tile<T, kRowsB, D>::kPitch;
#pragma unroll
  for (int k = 0; k < kRowsB / 16; ++k) {
    uint32_t left[kWarpRows / 16][4];
#pragma unroll
    for (int m = 0; m < kWarpRows / 16; ++m)
      a.template PackOperand<T>(m, k, left[m]);
#pragma unroll
    for (int chunk = 0; chunk < kCols / kChunk; chunk += 2) {
      uint32_t right[4];
      LoadMatricesTransposed(right, &b.At(Lane() % 16, chunk + Lane() / 16) +
                                        16 * k * kPitch + first_col / kChunk);
#pragma unroll
      for (int m = 0; m < kWarpRows / 16; ++m) {
        Mma<T>(out.tiles[m][chunk], left[m], right[0], right[1]);
        Mma<T>(out.tiles[m][chunk + 1], left[m], right[2], right[3]);
      }
    }
  }
}

// Once it returns, every thread's copies have landed, and every warp has
// finished with whatever it read before the call.
__device__ __forceinline__ void AwaitTiles() {
  CommitCopies();
  WaitCopies<0>();
  __syncthreads();
}

}  // namespace lockstep::cuda
