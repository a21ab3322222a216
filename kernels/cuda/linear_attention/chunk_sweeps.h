// The two sweeps that go chunk after chunk. A state's columns are independent,
// so a block takes 64 columns of one value head of one sequence, and each warp
// 16. All is transposed: the warp's part of the state is then a left operand,
// and stays in its registers in FP32. Each half of a chunk's work runs while
// the other half's tiles arrive.
#pragma once

#include "kernels/cuda/linear_attention/chunk_tiles.h"

namespace lockstep::cuda::delta {

inline constexpr int kSweepThreads = 4 * kWarpSize;
inline constexpr int kSweepCols = 64;

template <int D>
struct SweepTiles {
  PaddedTile<kTokens, D> k[2], q;
  SquareTile inverse, scores, values, leaving;
  Decays decays[2];
};

// A warp's 16 columns of a chunk's values, transposed.
using ValueColumns = Fragment<16, kTokens>;

template <int D>
struct Sweep {
  __device__ explicit Sweep(const ChunkArgs& args)
      : a(args), tiles(*reinterpret_cast<SweepTiles<D>*>(SharedMemory())) {
    const auto block = static_cast<int>(blockIdx.x);
    sequence = block / a.heads;
    head = block % a.heads;
    left = static_cast<int>(blockIdx.y) * kSweepCols;
    top = 16 * Warp();
  }

  __device__ bool has_columns() const { return left + top < a.value_size; }
  __device__ ChunkPlace At(int chunk) const {
    return {a, sequence, chunk, head};
  }

  template <typename Tile>
  __device__ __forceinline__ void Fetch(Tile& tile, const Window& window) {
    tile.template Fetch<kSweepThreads>(window);
  }
  __device__ __forceinline__ void FetchKeysAndDecays(int chunk) {
    Fetch(tiles.k[chunk % 2], At(chunk).Keys(a.k));
    tiles.decays[chunk % 2].Fetch(a.decays + At(chunk).number);
  }

  // Calls function(its place among a pass's FP32 states, element).
  template <typename Function>
  __device__ __forceinline__ void ForOwnCells(Fragment<16, D>& state,
                                              Function function) const {
    state.ForEach([&](int r, int c, float& cell) {
      const int row = state.Col(c);
      const int col = left + top + state.Row(r);
      if (row < a.key_size && col < a.value_size)
        function((head * a.key_size + row) * a.value_size + col, cell);
    });
  }
  __device__ __forceinline__ void Get(const float* all,
                                      Fragment<16, D>& state) const {
    if (all != nullptr)
      ForOwnCells(state, [&](int i, float& cell) { cell = Load(all + i); });
  }
  __device__ __forceinline__ void Put(float* all,
                                      Fragment<16, D>& state) const {
    if (all != nullptr)
      ForOwnCells(state, [&](int i, float cell) { Store(all + i, cell); });
  }

  __device__ __forceinline__ ValueColumns ReadValues() {
    ValueColumns values;
#pragma unroll
    for (int k = 0; k < kTokens / 16; ++k) {
      Piece piece;
      LeftTransposed(tiles.values, top)(k, piece.words);
      const Floats<kChunk> wide = Widen(piece);
#pragma unroll
      for (int i = 0; i < kChunk; ++i)
        values(i / 2 % 2, 4 * k + i / 4 * 2 + i % 2) = wide[i];
    }
    return values;
  }

  // They pass through the warp's own columns of a tile, to leave as rows.
  __device__ __forceinline__ void Deliver(ValueColumns& values,
                                          const Window& window) {
    values.ForEach([&](int r, int c, float value) {
      tiles.leaving.at[values.Col(c)][top + values.Row(r)] =
          static_cast<uint16_t>(PackPair<Bf16>(value, 0));
    });
    __syncwarp();
    const int col = top + Lane() % 2 * kChunk;
#pragma unroll
    for (int first = 0; first < kTokens; first += kWarpSize / 2) {
      const int row = first + Lane() / 2;
      if (window.Has(row, col)) {
        Store(window.At(row, col),
              tiles.leaving.template Vector<kChunk>(row, col));
      }
    }
  }

  const ChunkArgs& a;
  SweepTiles<D>& tiles;
  int sequence, head;
  int left;  // The block's first column.
  int top;   // The warp's, within the block's.
};

// Multiplies each token's column by factor(token).
template <typename Factor>
__device__ __forceinline__ void ScaleTokens(ValueColumns& values,
                                            Factor factor) {
  values.ForEach(
      [&](int /*r*/, int c, float& value) { value *= factor(values.Col(c)); });
}

template <int D>
__device__ __forceinline__ void DecayOverChunk(Fragment<16, D>& state,
                                               const Decays& decays) {
  const float decay = decays.a[kTokens - 1];
  state.ForEach([&](int /*r*/, int /*c*/, float& cell) { cell *= decay; });
}

// It writes the results, or for gradients each chunk's S and N, or neither.
template <int D>
__global__ void __launch_bounds__(kSweepThreads)
    ChunkForwardKernel(const ChunkArgs a) {
  Sweep<D> sweep(a);
  SweepTiles<D>& tiles = sweep.tiles;
  const bool has_results = a.out.present();
  const auto fetch_first_half = [&](const ChunkPlace& at) {
    sweep.Fetch(tiles.values, at.Values(a.v, sweep.left));
    if (has_results) sweep.Fetch(tiles.q, at.Keys(a.q));
  };
  sweep.FetchKeysAndDecays(0);
  fetch_first_half(sweep.At(0));
  Fragment<16, D> state;
  sweep.Get(a.FirstState(), state);

#pragma unroll 1
  for (int chunk = 0; chunk < a.chunks; ++chunk) {
    const ChunkPlace at = sweep.At(chunk);
    const Decays& decays = tiles.decays[chunk % 2];
    auto& k = tiles.k[chunk % 2];
    AwaitCopies();
    sweep.Fetch(tiles.inverse, at.Square(a.inverses));
    if (has_results) sweep.Fetch(tiles.scores, at.Square(a.scores));
    if (chunk + 1 < a.chunks) sweep.FetchKeysAndDecays(chunk + 1);
    ValueColumns errors, out;
    if (sweep.has_columns()) {
      if (a.states.present())
        StoreRows(state, at.State(a.states, sweep.left), sweep.top);
      AddMatMul<D>(errors, Rounded(state), RightTransposed(k));
      ValueColumns v = sweep.ReadValues();
      errors.ForEach([&](int r, int c, float& read) {
        const int i = errors.Col(c);
        read = decays.beta[i] * (v(r, c) - decays.a[i] * read);
      });
      if (has_results)
        AddMatMul<D>(out, Rounded(state), RightTransposed(tiles.q));
    }

    AwaitCopies();
    if (chunk + 1 < a.chunks) fetch_first_half(sweep.At(chunk + 1));
    if (!sweep.has_columns()) continue;
    ValueColumns updates;
    AddMatMul<kTokens, Filled::kUpper>(updates, Rounded(errors),
                                       Right(tiles.inverse));
    if (has_results) {
      ScaleTokens(out, [&](int i) { return a.scale * decays.a[i]; });
      AddMatMul<kTokens, Filled::kUpper>(out, Rounded(updates),
                                         RightTransposed(tiles.scores));
      sweep.Deliver(out, at.Values(a.out, sweep.left));
    } else if (a.updates.present()) {
      sweep.Deliver(updates, at.Updates(a.updates, sweep.left));
    }
    DecayOverChunk(state, decays);
    ScaleTokens(updates, [&](int i) { return decays.c[i]; });
    AddMatMul<kTokens>(state, Rounded(updates), Right(k));
  }
  sweep.Put(a.final_state, state);
}

// It writes each chunk's dS' and Z.
template <int D>
__global__ void __launch_bounds__(kSweepThreads)
    ChunkBackwardKernel(const ChunkArgs a) {
  Sweep<D> sweep(a);
  SweepTiles<D>& tiles = sweep.tiles;
  const auto fetch_first_half = [&](const ChunkPlace& at) {
    sweep.Fetch(tiles.values, at.Values(a.d_out, sweep.left));
    sweep.Fetch(tiles.scores, at.Square(a.scores));
  };
  sweep.FetchKeysAndDecays(a.chunks - 1);
  fetch_first_half(sweep.At(a.chunks - 1));
  Fragment<16, D> d_state;
  sweep.Get(a.d_final_state, d_state);

#pragma unroll 1
  for (int chunk = a.chunks - 1; chunk >= 0; --chunk) {
    const ChunkPlace at = sweep.At(chunk);
    const Decays& decays = tiles.decays[chunk % 2];
    auto& k = tiles.k[chunk % 2];
    AwaitCopies();
    sweep.Fetch(tiles.inverse, at.Square(a.inverses));
    sweep.Fetch(tiles.q, at.Keys(a.q));
    if (chunk > 0) sweep.FetchKeysAndDecays(chunk - 1);
    ValueColumns d_updates, d_out;
    if (sweep.has_columns()) {
      StoreRows(d_state, at.State(a.d_states, sweep.left), sweep.top);
      AddMatMul<D>(d_updates, Rounded(d_state), RightTransposed(k));
      ScaleTokens(d_updates, [&](int i) { return decays.c[i]; });
      d_out = sweep.ReadValues();
      AddMatMul<kTokens, Filled::kLower>(d_updates, Rounded(d_out),
                                         Right(tiles.scores));
    }

    AwaitCopies();
    if (chunk > 0) fetch_first_half(sweep.At(chunk - 1));
    if (!sweep.has_columns()) continue;
    DecayOverChunk(d_state, decays);
    ScaleTokens(d_out, [&](int i) { return a.scale * decays.a[i]; });
    AddMatMul<kTokens>(d_state, Rounded(d_out), Right(tiles.q));
    ValueColumns z;
    AddMatMul<kTokens, Filled::kLower>(z, Rounded(d_updates),
                                       RightTransposed(tiles.inverse));
    sweep.Deliver(z, at.Updates(a.d_updates, sweep.left));
    ScaleTokens(z, [&](int i) { return -decays.beta[i] * decays.a[i]; });
    AddMatMul<kTokens>(d_state, Rounded(z), Right(k));
  }
  sweep.Put(a.d_state, d_state);
}

}  // namespace lockstep::cuda::delta
