// What a chunk needs that does not depend on the state: its decays, T and P.
// A block takes one chunk of one value head.
#pragma once

#include "kernels/cuda/linear_attention/chunk_tiles.h"

namespace lockstep::cuda::delta {

inline constexpr int kMatrixThreads = 4 * kWarpSize;

template <int D>
struct MatrixTiles {
  PaddedTile<kTokens, D> q, k;
  Decays decays;
  float log2_decay[kTokens];
  alignas(16) float lower[kTokens][kTokens + 4];  // βKKᵀ ∘ Γ
};

// The first 64 threads take a token each.
__device__ __forceinline__ void FindDecays(const ChunkPlace& at,
                                           float (&log2_decay)[kTokens],
                                           Decays& decays) {
  // Less than this decays to 0 anyway, and would cost the sums their precision.
  constexpr float kLeast = -128;
  const auto i = static_cast<int>(threadIdx.x);
  if (i < kTokens) {
    const int row = min(i, at.rows - 1);
    const int token = at.first + row;
    const float own = kLog2E * Load(at.a.log_decay.At(token, at.head));
    log2_decay[i] = i > row ? 0 : own < kLeast ? kLeast : own;
    decays.beta[i] = i > row ? 0 : Load(at.a.beta.At(token, at.head));
    decays.start[i] = row - Load(at.a.positions + token);
  }
  __syncthreads();
  if (i < kTokens) {
    float sum = 0;
    for (int j = max(decays.start[i] + 1, 0); j <= i; ++j) sum += log2_decay[j];
    decays.log2_sum[i] = sum;
    decays.a[i] = decays.start[i] < 0 ? Exp2(sum) : 0;
  }
  __syncthreads();
  if (i < kTokens) decays.c[i] = decays.Between(kTokens - 1, i);
}

// A thread finds column j of (I + low(lower))⁻¹ in FP32, by substitution.
__device__ __forceinline__ void StoreInverseColumn(
    const float (&lower)[kTokens][kTokens + 4], int j, const Window& window) {
  Floats<kChunk> column[kTokens / kChunk];
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    float value = i == j ? 1 : 0;
#pragma unroll
    for (int m = 0; m < kTokens; ++m) {
      if (m < i) value -= lower[i][m] * column[m / kChunk][m % kChunk];
    }
    column[i / kChunk][i % kChunk] = value;
  }
#pragma unroll
  for (int i = 0; i < kTokens; i += kChunk)
    Store(window.At(j, i), Narrow<Bf16>(column[i / kChunk]));
}

template <int D>
__global__ void __launch_bounds__(kMatrixThreads)
    ChunkMatricesKernel(const ChunkArgs a) {
  auto& tiles = *reinterpret_cast<MatrixTiles<D>*>(SharedMemory());
  const auto block = static_cast<int>(blockIdx.x);
  const ChunkPlace at(a, block / a.heads / a.chunks, block / a.heads % a.chunks,
                      block % a.heads);
  tiles.q.template Fetch<kMatrixThreads>(at.Keys(a.q));
  tiles.k.template Fetch<kMatrixThreads>(at.Keys(a.k));
  FindDecays(at, tiles.log2_decay, tiles.decays);
  AwaitCopies();

  const int top = 16 * Warp();
  Fragment<16, kTokens> scores, overlaps;
  AddMatMul<D>(scores, Left(tiles.q, top), RightTransposed(tiles.k));
  AddMatMul<D>(overlaps, Left(tiles.k, top), RightTransposed(tiles.k));
  scores.ForEach([&](int r, int c, float& score) {
    const int i = top + scores.Row(r);
    const int j = scores.Col(c);
    const float decay = tiles.decays.Between(i, j);
    score *= a.scale * decay;
    tiles.lower[i][j] = tiles.decays.beta[i] * decay * overlaps(r, c);
  });
  StoreRows(scores, at.Square(a.scores), top);
  if (threadIdx.x < sizeof(Decays) / sizeof(Piece)) {
    Store(reinterpret_cast<Piece*>(a.decays + at.number) + threadIdx.x,
          reinterpret_cast<const Piece*>(&tiles.decays)[threadIdx.x]);
  }
  __syncthreads();
  if (threadIdx.x < kTokens) {
    StoreInverseColumn(tiles.lower, static_cast<int>(threadIdx.x),
                       at.Square(a.inverses));
  }
}

}  // namespace lockstep::cuda::delta
