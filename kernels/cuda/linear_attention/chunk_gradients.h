// The gradients, from what the sweeps left. A block takes one chunk of one key
// head, and sums dQ and dK over its value heads in registers. A warp has 16
// tokens, and half of each matrix's columns. The sums over dv come in slices,
// through a ring.
#pragma once

#include "kernels/cuda/linear_attention/chunk_tiles.h"

namespace lockstep::cuda::delta {

inline constexpr int kGradientWarps = 8;
inline constexpr int kGradientThreads = kGradientWarps * kWarpSize;
inline constexpr int kSliceCols = 16;
inline constexpr int kSliceSlots = 3;

template <int D>
struct Slice {
  __device__ __forceinline__ void Fetch(const ChunkPlace& at, int left) {
    const ChunkArgs& a = at.a;
    if (left >= a.value_size) return;
    d_out.template Fetch<kGradientThreads>(at.Values(a.d_out, left));
    v.template Fetch<kGradientThreads>(at.Values(a.v, left));
    n.template Fetch<kGradientThreads>(at.Updates(a.updates, left));
    z.template Fetch<kGradientThreads>(at.Updates(a.d_updates, left));
    state.template Fetch<kGradientThreads>(at.State(a.states, left));
    d_state.template Fetch<kGradientThreads>(at.State(a.d_states, left));
  }

  PaddedTile<kTokens, kSliceCols> d_out, v, n, z;
  PaddedTile<kSliceCols, D> state, d_state;
};

template <int D>
struct GradientTiles {
  struct Masked {
    SquareTile m, f, beta_f;
  };

  PaddedTile<kTokens, D> q, k;
  union {
    Slice<D> ring[kSliceSlots];
    Masked masked;
  };
  Decays decays;
  // Each is in two halves, or in a part for each warp.
  float d_log_sums[2][kTokens];
  float k_dot_x[2][kTokens];
  float z_dot_v[2][kTokens];
  float final_overlaps[kGradientWarps];  // The sum of dS' ∘ S'.
};

__device__ __forceinline__ float DotOfPieces(const Piece& a, const Piece& b) {
  const Floats<kChunk> x = Widen(a), y = Widen(b);
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) sum += x[i] * y[i];
  return sum;
}

// One value head's part of the block's work.
template <int D>
struct HeadGradients {
  using Keys = Fragment<16, D / 2>;

  __device__ explicit HeadGradients(GradientTiles<D>& shared)
      : tiles(shared), top(Warp() % 4 * 16), half(Warp() / 4) {}

  // dO·Sᵀ, ZSᵀ, N·dS'ᵀ, dO·Nᵀ and ZNᵀ. It also stores dV.
  __device__ __forceinline__ void SumOverValues(const ChunkPlace& at) {
    __syncthreads();  // Others may still be reading the last head's.
    tiles.decays.Fetch(at.a.decays + at.number);
    tiles.ring[0].Fetch(at, 0);
    CommitCopies();
    tiles.ring[1].Fetch(at, kSliceCols);
    const auto thread = static_cast<int>(threadIdx.x);
    float z_dot_v = 0;
#pragma unroll 1
    for (int i = 0; i * kSliceCols < at.a.value_size; ++i) {
      AwaitCopies<1>();
      tiles.ring[(i + 2) % kSliceSlots].Fetch(at, (i + 2) * kSliceCols);
      Slice<D>& s = tiles.ring[i % kSliceSlots];
      const int left = half * D / 2;
      AddMatMul<kSliceCols>(d_q, Left(s.d_out, top), Right(s.state, left));
      AddMatMul<kSliceCols>(x, Left(s.z, top), Right(s.state, left));
      AddMatMul<kSliceCols>(y, Left(s.n, top), Right(s.d_state, left));
      const auto updates = RightTransposed(s.n, half * kTokens / 2);
      AddMatMul<kSliceCols>(m, Left(s.d_out, top), updates);
      AddMatMul<kSliceCols>(f, Left(s.z, top), updates);
      if (thread < kSliceCols * D / kChunk) {
        const int row = thread / (D / kChunk);
        const int col = thread % (D / kChunk) * kChunk;
        final_overlap +=
            DotOfPieces(s.state.template Vector<kChunk>(row, col),
                        s.d_state.template Vector<kChunk>(row, col));
      }
      if (thread < 2 * kTokens)
        z_dot_v += StoreValueGradient(s, at.Values(at.a.d_v, i * kSliceCols));
    }
    if (thread < 2 * kTokens) tiles.z_dot_v[thread % 2][thread / 2] = z_dot_v;
    final_overlap *= tiles.decays.a[kTokens - 1];
  }

  // Of a piece for each thread. Returns its dot(Z, V).
  __device__ __forceinline__ float StoreValueGradient(Slice<D>& s,
                                                      const Window& d_v) {
    const auto row = static_cast<int>(threadIdx.x / 2);
    const auto col = static_cast<int>(threadIdx.x % 2 * kChunk);
    const Piece z = s.z.template Vector<kChunk>(row, col);
    Floats<kChunk> scaled = Widen(z);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) scaled[i] *= tiles.decays.beta[row];
    if (d_v.Has(row, col)) Store(d_v.At(row, col), Narrow<Bf16>(scaled));
    return DotOfPieces(z, s.v.template Vector<kChunk>(row, col));
  }

  // M, F and βF take the ring's place.
  __device__ __forceinline__ void ShareMasked(float scale) {
    const Decays& decays = tiles.decays;
    __syncthreads();
    m.ForEach([&](int r, int c, float /*value*/) {
      if (c % 2 != 0) return;
      const int i = top + m.Row(r);
      const int j = half * kTokens / 2 + m.Col(c);
      Floats<2> own_m, own_f, own_beta_f;
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const float decay = decays.Between(i, j + e);
        own_m[e] = scale * decay * m(r, c + e);
        own_f[e] = j + e < i ? -decay * f(r, c + e) : 0;
        own_beta_f[e] = decays.beta[i] * own_f[e];
      }
      tiles.masked.m.template Vector<2>(i, j) = Narrow<Bf16>(own_m);
      tiles.masked.f.template Vector<2>(i, j) = Narrow<Bf16>(own_f);
      tiles.masked.beta_f.template Vector<2>(i, j) = Narrow<Bf16>(own_beta_f);
    });
    __syncthreads();
  }

  // This lane's share of each of its two rows' dot(keys, sums).
  __device__ __forceinline__ Floats<2> Dots(PaddedTile<kTokens, D>& keys,
                                            Keys& sums) const {
    Floats<2> dots{};
    sums.ForEach([&](int r, int c, float sum) {
      if (c % 2 != 0) return;
      const Floats<2> pair = Widen(keys.template Vector<2>(
          top + sums.Row(r), half * D / 2 + sums.Col(c)));
      dots[r] += pair[0] * sum + pair[1] * sums(r, c + 1);
    });
    return dots;
  }

  // Completes dQ, X and Y, adds them to the key head's, and shares their dots.
  __device__ __forceinline__ void SumOverTokens(float scale, Keys& all_d_q,
                                                Keys& all_d_k) {
    const Decays& decays = tiles.decays;
    const auto k = Right(tiles.k, half * D / 2);
    d_q.ForEach([&](int r, int c, float& value) {
      const int i = top + d_q.Row(r);
      value *= scale * decays.a[i];
      x(r, c) *= -decays.a[i];
      y(r, c) *= decays.c[i];
    });
    const Floats<2> written = Dots(tiles.k, y);
    final_overlap =
        ReduceLanes(final_overlap + written[0] + written[1], kWarpSize, Plus());
    if (Lane() == 0) tiles.final_overlaps[Warp()] = final_overlap;
    AddMatMul<kTokens>(d_q, Left(tiles.masked.m, top), k);
    AddMatMul<kTokens>(x, Left(tiles.masked.f, top), k);
    AddMatMul<kTokens>(y, LeftTransposed(tiles.masked.m, top),
                       Right(tiles.q, half * D / 2));
    AddMatMul<kTokens>(y, LeftTransposed(tiles.masked.beta_f, top), k);
    d_q.ForEach([&](int r, int c, float value) {
      all_d_q(r, c) += value;
      all_d_k(r, c) += decays.beta[top + d_q.Row(r)] * x(r, c) + y(r, c);
    });
    const Floats<2> of_q = Dots(tiles.q, d_q);
    const Floats<2> of_x = Dots(tiles.k, x);
    const Floats<2> of_y = Dots(tiles.k, y);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int i = top + d_q.Row(r);
      const Floats<2> sums = ReduceLanes(
          Floats<2>{of_q[r] + decays.beta[i] * of_x[r] - of_y[r], of_x[r]},
          kQuad, Plus());
      if (Lane() % kQuad != 0) continue;
      tiles.d_log_sums[half][i] = sums[0];
      tiles.k_dot_x[half][i] = sums[1];
    }
    __syncthreads();
  }

  // A token's decay acts on it and on every later token of its document,
  // unless it starts that document.
  __device__ __forceinline__ void StoreGates(const ChunkPlace& at) const {
    const auto t = static_cast<int>(threadIdx.x);
    if (t >= at.rows) return;
    float d_log_decay = 0;
    int i = t;
    for (; i < kTokens && tiles.decays.start[i] < t; ++i)
      d_log_decay += tiles.d_log_sums[0][i] + tiles.d_log_sums[1][i];
    if (i == kTokens) {
      for (const float part : tiles.final_overlaps) d_log_decay += part;
    }
    Store(at.a.d_log_decay.At(at.first + t, at.head), d_log_decay);
    Store(at.a.d_beta.At(at.first + t, at.head),
          tiles.z_dot_v[0][t] + tiles.z_dot_v[1][t] + tiles.k_dot_x[0][t] +
              tiles.k_dot_x[1][t]);
  }

  GradientTiles<D>& tiles;
  int top;
  int half;
  Keys d_q, x, y;
  Fragment<16, kTokens / 2> m, f;
  float final_overlap = 0;  // This thread's share.
};

template <int D>
__global__ void __launch_bounds__(kGradientThreads)
    ChunkGradientsKernel(const ChunkArgs a) {
  auto& tiles = *reinterpret_cast<GradientTiles<D>*>(SharedMemory());
  const int sequence = static_cast<int>(blockIdx.x) / a.chunks;
  const int chunk = static_cast<int>(blockIdx.x) % a.chunks;
  const int first_head = static_cast<int>(blockIdx.y) * a.group;
  const ChunkPlace first(a, sequence, chunk, first_head);
  tiles.q.template Fetch<kGradientThreads>(first.Keys(a.q));
  tiles.k.template Fetch<kGradientThreads>(first.Keys(a.k));
  Fragment<16, D / 2> d_q, d_k;
#pragma unroll 1
  for (int head = first_head; head < first_head + a.group; ++head) {
    const ChunkPlace at(a, sequence, chunk, head);
    HeadGradients<D> own(tiles);
    own.SumOverValues(at);
    own.ShareMasked(a.scale);
    own.SumOverTokens(a.scale, d_q, d_k);
    own.StoreGates(at);
  }
  const Window q_window = first.Keys(a.d_q), k_window = first.Keys(a.d_k);
  d_q.ForEach([&](int r, int c, float value) {
    const int row = Warp() % 4 * 16 + d_q.Row(r);
    const int col = Warp() / 4 * D / 2 + d_q.Col(c);
    if (c % 2 != 0 || !q_window.Has(row, col)) return;
    q_window.matrix.Write(row, col, Floats<2>{value, d_q(r, c + 1)});
    k_window.matrix.Write(row, col, Floats<2>{d_k(r, c), d_k(r, c + 1)});
  });
}

}  // namespace lockstep::cuda::delta
