// What Hopper's two backward passes share. They rebuild the weights P from the
// saved log-sum-exp, and find the scores' gradient as P ∘ (d_out · vᵀ - delta).
#pragma once

#include "kernels/cuda/attention/hopper_pipeline.h"

namespace lockstep::cuda {

// On 64 queries of one head. Those past the last token have zeros, which with a
// zero query and gradient add nothing.
struct alignas(16) SoftmaxStatsTile {
  static constexpr int kQueries = 64;

  float log2_sum_exp[kQueries];
  float delta[kQueries];  // d_out · out
  int first_key[kQueries];
};

// Queues the kernel that writes them, head after head, for whole blocks of
// tokens.
cudaError_t WriteSoftmaxStats(const AttentionBackward& op, std::byte* stats,
                              const Queue& queue);

template <typename T>
struct HopperStatsArgs : AttentionGradientArgs<T> {
  static HopperStatsArgs Of(const AttentionBackward& op, std::byte* memory) {
    HopperStatsArgs args{AttentionGradientArgs<T>::Of(op),
                         static_cast<int>(RoundUp(op.d_q.rows, kBlockRows))};
    args.stats = memory;
    return args;
  }

  __device__ SoftmaxStatsTile* StatsOf(int head, int query) const {
    return reinterpret_cast<SoftmaxStatsTile*>(this->stats) +
           (int64_t{head} * padded_tokens + query) / SoftmaxStatsTile::kQueries;
  }

  int padded_tokens;  // To whole blocks.
};

template <typename T>
struct HopperOperandArgs : HopperStatsArgs<T> {
  cudaError_t Describe(const AttentionBackward& op, std::byte* stats_memory) {
    static_cast<HopperStatsArgs<T>&>(*this) =
        HopperStatsArgs<T>::Of(op, stats_memory);
    if (const cudaError_t error = maps.Describe(op.forward)) return error;
    return MapHeads(op.d_out, op.forward.head_size, d_out_map);
  }

  QkvMaps maps;
  CUtensorMap d_out_map;
};

// The same tokens of two matrices.
template <typename T, int kRows, int D>
struct TilePair {
  static constexpr int kBytes = 2 * SwizzledTile<T, kRows, D>::kBytes;

  __device__ __forceinline__ void Fetch(const CUtensorMap& first_map,
                                        const CUtensorMap& second_map, int head,
                                        int token, Barrier& landed) {
    first.Fetch(first_map, head, token, landed);
    second.Fetch(second_map, head, token, landed);
  }

  SwizzledTile<T, kRows, D> first, second;
};

// Where a warp's scores lie.
struct ScorePlace {
  int top;    // Its warpgroup's first row in the tile of keys.
  int first;  // Its own first key.
  int query;  // The stage's first.
};

// The queries that stream past a tile of keys at a time. In its sums rows are
// keys, and columns queries.
template <typename T, int D>
struct HopperQueryStage {
  static constexpr int kQueries = HopperKeyTiling(D).step;
  using Keys = TilePair<T, HopperKeyTiling(D).rows, D>;

  // For the producer.
  template <typename StageRing>
  static __device__ __forceinline__ void Fetch(StageRing& ring, uint32_t turn,
                                               const HopperOperandArgs<T>& a,
                                               int head, int query) {
    ring.Fill(turn, decltype(tiles)::kBytes + sizeof(stats),
              [&](HopperQueryStage& stage, Barrier& landed) {
                stage.tiles.Fetch(a.maps.q, a.d_out_map, head, query, landed);
                CopyBytes(stage.stats, a.StatsOf(head, query),
                          sizeof(stage.stats), landed);
              });
  }

  // For a consumer that holds this stage as the ring's `turn`.
  template <typename StageRing>
  __device__ __forceinline__ void Differentiate(
      StageRing& ring, uint32_t turn, const Keys& keys, ScorePlace place,
      float log2_scale, RoundedSums<T, kQueries>& weights,
      RoundedSums<T, kQueries>& d_scores) const {
    WarpgroupSums<kQueries> scores;
    WarpgroupSums<kQueries> d_weights;
    StartProductWithTranspose(scores, keys.first, place.top, tiles.first);
    StartProductWithTranspose(d_weights, keys.second, place.top, tiles.second);
    AwaitSums<1>(scores);
    Mask(place.first, place.query, scores);
    scores.ForEach([&](int /*r*/, int c, float& score) {
      score = Exp2(score * log2_scale - StatsOf(c).log2_sum_exp[At(c)]);
    });
    ring.ComputeFirst(scores, turn);
    AwaitSums<0>(d_weights);
    d_weights.ForEach([&](int r, int c, float& value) {
      value = scores(r, c) * (value - StatsOf(c).delta[At(c)]);
    });
    weights.Set(scores);
    d_scores.Set(d_weights);
  }

  __device__ __forceinline__ void Mask(int first, int query,
                                       WarpgroupSums<kQueries>& scores) const {
    const int latest_first_key =
        StatsOf(scores.kOwnCols - 1).first_key[SoftmaxStatsTile::kQueries - 1];
    if (first + 15 <= query && first >= latest_first_key) return;
    scores.ForEach([&](int r, int c, float& score) {
      const int key = first + scores.Row(r);
      if (key < StatsOf(c).first_key[At(c)] || key > query + scores.Col(c))
        score = -INFINITY;
    });
  }

  __device__ const SoftmaxStatsTile& StatsOf(int c) const {
    return stats[c / (SoftmaxStatsTile::kQueries / kQuad)];
  }
  // A lane's c-th column, among the queries of StatsOf(c).
  static __device__ int At(int c) {
    return WarpgroupSums<kQueries>::Col(c %
                                        (SoftmaxStatsTile::kQueries / kQuad));
  }

  TilePair<T, kQueries, D> tiles;  // q and d_out.
  SoftmaxStatsTile stats[kQueries / SoftmaxStatsTile::kQueries];
};

}  // namespace lockstep::cuda
