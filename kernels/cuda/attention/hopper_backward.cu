// Three kernels: one writes the queries' stats, one owns queries and finds
// d_q, and one owns keys and finds d_k and d_v.
#include "kernels/cuda/attention/hopper_gradients.h"
#include "kernels/cuda/attention/key_parts.h"

namespace lockstep::cuda {
namespace {

template <typename T, int D>
struct HopperGradientArgs : HopperOperandArgs<T> {
  Schedule query_schedule;
  Schedule key_schedule;
};

// D / 8 neighbouring lanes take one query. It reads `out` and `d_out` once.
template <typename T, int D>
__global__ void __launch_bounds__(kBlockThreads)
    SoftmaxStatsKernel(const __grid_constant__ HopperStatsArgs<T> a) {
  constexpr int kLanes = D / kChunk;
  const auto head = static_cast<int>(blockIdx.y);
  const auto query = static_cast<int>(blockIdx.x * (kBlockThreads / kLanes) +
                                      threadIdx.x / kLanes);
  const int chunk = Lane() % kLanes;
  const Head<T> out(a, a.out, head);
  float delta = 0;
  if (out.Has(query, chunk)) {
    const auto values = out.matrix.template Read<kChunk>(query, chunk * kChunk);
    const auto gradients =
        Head<T>(a, a.d_out, head)
            .matrix.template Read<kChunk>(query, chunk * kChunk);
    for (int i = 0; i < kChunk; ++i) delta += values[i] * gradients[i];
  }
  delta = ReduceLanes(delta, kLanes, Plus());
  if (chunk != 0) return;
  SoftmaxStatsTile* stats = a.StatsOf(head, query);
  const int at = query % SoftmaxStatsTile::kQueries;
  Store(&stats->log2_sum_exp[at],
        query < a.tokens ? Load(a.log_sum_exp.At(query, head)) * kLog2E : 0);
  Store(&stats->delta[at], delta);
  Store(&stats->first_key[at], a.FirstKey(query));
}

// A piece is 128 queries of one head, and keys and values stream past them.
template <typename T, int D>
struct HopperQueryGradient {
  static constexpr int kKeys = HopperQueryTiling(D).step;
  static_assert(HopperQueryTiling(D).rows == kBlockRows);
  using Queries = TilePair<T, kBlockRows, D>;
  using Shared = Rings<Ring<Queries, D == 64 ? 2 : 1>,
                       Ring<SwizzledTile<T, kKeys, D>, D == 64    ? 8
                                                       : D == 128 ? 4
                                                                  : 3>>;

  __device__ __forceinline__ void Produce(const Piece& piece,
                                          uint32_t piece_turn) {
    auto& [queries, ring] = shared;
    const int key_head = piece.head / a.group;
#pragma unroll 1
    for (int key = piece.begin; key < piece.end; key += kKeys) {
      // Values first, since their slot is released first.
      ring.Fetch(turn++, a.maps.v, key_head, key);
      ring.Fetch(turn++, a.maps.k, key_head, key);
      // Not before those, which need not wait for the last piece to end.
      if (key != piece.begin) continue;
      queries.Fill(
          piece_turn, Queries::kBytes, [&](Queries& tiles, Barrier& landed) {
            tiles.Fetch(a.maps.q, a.d_out_map, piece.head, piece.first, landed);
          });
    }
  }

  __device__ __forceinline__ void Consume(const Piece& piece,
                                          uint32_t piece_turn, int consumer) {
    auto& [queries, ring] = shared;
    const int top = consumer * kWarpgroupRows;
    const int first = piece.first + top + WarpTop();
    const Visibility<16> visibility(a, first);
    const float log2_scale = a.scale * kLog2E;
    WarpgroupSums<kKeys> scores;
    WarpgroupSums<kKeys> d_weights;
    WarpgroupSums<D> d_q;
    const SoftmaxStatsTile* stats = a.StatsOf(piece.head, first);
    float log2_sum_exp[2];
    float delta[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      log2_sum_exp[r] = Load(&stats->log2_sum_exp[WarpTop() + d_q.Row(r)]);
      delta[r] = Load(&stats->delta[WarpTop() + d_q.Row(r)]);
    }

    const auto& [q, d_out] = queries.Acquire(piece_turn);
#pragma unroll 1
    for (int key = piece.begin; key < piece.end; key += kKeys, turn += 2) {
      const auto& k = ring.Acquire(turn + 1);
      StartProductWithTranspose(scores, q, top, k);
      StartProductWithTranspose(d_weights, d_out, top, ring.Acquire(turn));
      AwaitSums<1>(scores);
      visibility.Mask(a, key, scores);
      scores.ForEach([&](int r, int /*c*/, float& score) {
        score = Exp2(score * log2_scale - log2_sum_exp[r]);
      });
      ring.ComputeFirst(scores, turn);
      AwaitSums<0>(d_weights);
      ring.Release(turn);
      if (key + kKeys >= piece.end) queries.Release(piece_turn);
      scores.ForEach([&](int r, int c, float& weight) {
        weight *= d_weights(r, c) - delta[r];
      });
      RoundedSums<T, kKeys> d_scores;
      d_scores.Set(scores);
      StartAddingProduct(d_q, d_scores, k);
      AwaitSums<0>(d_q);
      ring.Release(turn + 1);
    }
    StoreSums(d_q, a.scale, Head<T>(a, a.d_q, piece.head), first);
  }

  const HopperGradientArgs<T, D>& a;
  Shared& shared;
  uint32_t turn = 0;  // Of the streaming ring.
};

// A piece is a tile of keys, and the queries of the heads that share them
// stream past. Rows are keys here, and columns queries. The consumers take 64
// keys each, or with wide heads a slice of the columns each.
template <typename T, int D>
struct HopperKeyGradient {
  static constexpr int kKeys = HopperKeyTiling(D).rows;
  static constexpr int kCols = D / KeyGradientSlices(D);
  static constexpr int kQueries = HopperKeyTiling(D).step;
  using Keys = TilePair<T, kKeys, D>;

  using Stage = HopperQueryStage<T, D>;
  using Shared =
      Rings<Ring<Keys, D == 64 ? 2 : 1>, Ring<Stage, D == 256 ? 2 : 4>>;

  __device__ __forceinline__ void Produce(const Piece& piece,
                                          uint32_t piece_turn) {
    auto& [keys, ring] = shared;
    keys.Fill(piece_turn, Keys::kBytes, [&](Keys& tiles, Barrier& landed) {
      tiles.Fetch(a.maps.k, a.maps.v, piece.head, piece.first, landed);
    });
#pragma unroll 1
    for (int head = piece.first_query_head;
         head < piece.first_query_head + piece.query_heads; ++head) {
#pragma unroll 1
      for (int query = piece.first; query < piece.end; query += kQueries)
        Stage::Fetch(ring, turn++, a, head, query);
    }
  }

  __device__ __forceinline__ void Consume(const Piece& piece,
                                          uint32_t piece_turn, int consumer) {
    auto& [keys, ring] = shared;
    const int top = kCols == D ? consumer * kWarpgroupRows : 0;
    const int left = kCols == D ? 0 : consumer * kCols;
    const int first = piece.first + top + WarpTop();
    const float log2_scale = a.scale * kLog2E;
    WarpgroupSums<kCols> d_k;
    WarpgroupSums<kCols> d_v;

    const Keys& own = keys.Acquire(piece_turn);
#pragma unroll 1
    for (int heads = piece.query_heads; heads > 0; --heads) {
#pragma unroll 1
      for (int query = piece.first; query < piece.end;
           query += kQueries, ++turn) {
        const Stage& stage = ring.Acquire(turn);
        const auto& [q, d_out] = stage.tiles;
        RoundedSums<T, kQueries> weights;
        RoundedSums<T, kQueries> d_scores;
        stage.Differentiate(ring, turn, own, {top, first, query}, log2_scale,
                            weights, d_scores);
        StartAddingProduct(d_v, weights, d_out, left);
        StartAddingProduct(d_k, d_scores, q, left);
        AwaitSums<0>(d_v, d_k);
        ring.Release(turn);
      }
    }
    keys.Release(piece_turn);
    if (piece.parts > 1) return StoreKeyPart(a, piece, first, left, d_k, d_v);
    StoreSums(d_k, a.scale, Head<T>(a, a.d_k, piece.head), first, left);
    StoreSums(d_v, 1, Head<T>(a, a.d_v, piece.head), first, left);
  }

  const HopperGradientArgs<T, D>& a;
  Shared& shared;
  uint32_t turn = 0;  // Of the streaming ring.
};

template <typename T, int D>
__global__ void __launch_bounds__(kHopperThreads, 1) HopperQueryGradientKernel(
    const __grid_constant__ HopperGradientArgs<T, D> a) {
  RunPieces<HopperQueryGradient<T, D>>(a, a.query_schedule);
}

template <typename T, int D>
__global__ void __launch_bounds__(kHopperThreads, 1) HopperKeyGradientKernel(
    const __grid_constant__ HopperGradientArgs<T, D> a) {
  RunPieces<HopperKeyGradient<T, D>>(a, a.key_schedule);
}

}  // namespace

cudaError_t WriteSoftmaxStats(const AttentionBackward& op, std::byte* stats,
                              const Queue& queue) {
  const AttentionForward& in = op.forward;
  return WithHeadSize(in, [&]<typename T, int D>(Instance<T, D>) {
    const auto args = HopperStatsArgs<T>::Of(op, stats);
    return Launch(
        queue, SoftmaxStatsKernel<T, D>,
        {.blocks = int64_t{args.padded_tokens} * D / kChunk / kBlockThreads,
         .blocks_y = in.q.cols / in.head_size},
        args);
  });
}

cudaError_t RunHopper(const AttentionBackward& op, const Queue& queue) {
  const AttentionForward& in = op.forward;
  return WithHeadSize(in, [&]<typename T, int D>(Instance<T, D>) {
    HopperGradientArgs<T, D> args{
        {}, {op, HopperQueryTiling(D), queue}, {op, HopperKeyTiling(D), queue}};
    if (const cudaError_t error =
            args.Describe(op, args.key_schedule.StatsMemory(op, queue)))
      return error;
    if (const cudaError_t error =
            PlanSchedules(in, queue, args.query_schedule, args.key_schedule))
      return error;
    if (const cudaError_t error = WriteSoftmaxStats(op, args.stats, queue))
      return error;
    if (const cudaError_t error =
            Launch(queue, HopperQueryGradientKernel<T, D>,
                   PersistentGridOf<HopperQueryGradient<T, D>>(
                       args.query_schedule, queue),
                   args))
      return error;
    if (const cudaError_t error = Launch(
            queue, HopperKeyGradientKernel<T, D>,
            PersistentGridOf<HopperKeyGradient<T, D>>(args.key_schedule, queue),
            args))
      return error;
    return AddKeyParts(op, args.key_schedule, queue);
  });
}

}  // namespace lockstep::cuda
