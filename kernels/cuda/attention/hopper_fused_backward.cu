// A piece is 128 keys, and the queries of the heads that share them stream
// past. Besides d_k and d_v, the block finds its keys' share of d_q, and adds
// it to FP32 sums in global memory, which a last kernel rounds.
//
// The tiles of keys add to a sum from first to last, each when a counter says
// that it is its turn, so timing changes no bit. A tile waits only for earlier
// ones, which the schedule hands out earlier, and only to running blocks. So
// the earliest unfinished piece never waits, however blocks are scheduled.
//
// Every block goes from its last queries to its first. Those that start
// together then follow one another closely, and share the queries in cache.
#include "kernels/cuda/attention/hopper_gradients.h"

namespace lockstep::cuda {
namespace {

// 64 queries by 64 columns of d_q, unscaled, as a warpgroup's threads hold
// them.
struct QuerySums {
  using Sums = WarpgroupSums<kBoxSide>;
  static constexpr int kVectors = kBoxSide / kChunk;

  // Which of an op's it is.
  template <int D>
  static __device__ int IndexOf(int padded_tokens, int head, int query,
                                int col) {
    return (head * (padded_tokens / kBoxSide) + query / kBoxSide) *
               (D / kBoxSide) +
           col / kBoxSide;
  }

  Stored<float, 4> vectors[kVectors][kWarpgroupThreads];
};

// From a consumer to the thread that adds for it.
struct QuerySumsMessage {
  static constexpr int kNoMore = -1;

  QuerySums sums;
  int index;
  uint32_t earlier_tiles;  // That add to the same sums.
};

template <typename T>
struct HopperFusedArgs : HopperOperandArgs<T> {
  Schedule schedule;
  QuerySums* sums;
  uint32_t* added_tiles;  // For each of `sums`.
};

template <typename T, int D>
struct HopperFusedGradients {
  static constexpr int kKeys = HopperFusedTiling(D).rows;
  static constexpr int kQueries = HopperFusedTiling(D).step;
  static_assert(kKeys == kBlockRows &&
                kQueries * D == kConsumers * kBoxSide * kBoxSide);
  using Stage = HopperQueryStage<T, D>;
  using Keys = Stage::Keys;
  using ScoreTile = SwizzledTile<T, kKeys, kQueries>;

  struct Shared {
    // The whole block calls it first.
    static __device__ Shared& SetUp() {
      constexpr int kWarps = kWarpgroupThreads / kWarpSize;
      auto& rings = *reinterpret_cast<Shared*>(SharedMemory());
      if (threadIdx.x == 0) {
        rings.keys.InitBarriers();
        rings.stages.InitBarriers();
        rings.d_scores.InitBarriers(kConsumers * kWarps,
                                    /*writers=*/kConsumers * kWarps);
        for (auto& ring : rings.messages)
          ring.InitBarriers(1, /*writers=*/kWarps);
      }
      __syncthreads();
      return rings;
    }

    Ring<Keys, 1> keys;
    Ring<Stage, 3> stages;
    // Each consumer has half of the keys, and d_q sums over all of them.
    Ring<ScoreTile, 1> d_scores;
    Ring<QuerySumsMessage, 1> messages[kConsumers];
  };

  template <typename Function>
  static __device__ __forceinline__ void ForEachStep(const Piece& piece,
                                                     Function function) {
#pragma unroll 1
    for (int query = piece.end - kQueries; query >= piece.first;
         query -= kQueries) {
#pragma unroll 1
      for (int head = 0; head < piece.query_heads; ++head)
        function(piece.first_query_head + head, query);
    }
  }

  __device__ __forceinline__ void Produce(const Piece& piece,
                                          uint32_t piece_turn) {
    shared.keys.Fill(
        piece_turn, Keys::kBytes, [&](Keys& tiles, Barrier& landed) {
          tiles.Fetch(a.maps.k, a.maps.v, piece.head, piece.first, landed);
        });
    ForEachStep(piece, [&](int head, int query) {
      Stage::Fetch(shared.stages, turn++, a, head, query);
    });
  }

  // Writes a warp's 16 keys, from `top`, as TMA would have.
  static __device__ __forceinline__ void WriteScores(
      const RoundedSums<T, kQueries>& scores, int top, ScoreTile& tile) {
    constexpr int kRowChunks = kBoxSide / kChunk;
    const int row = Lane() / kQuad;
#pragma unroll
    for (int chunk = 0; chunk < kQueries / kChunk; ++chunk) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        auto* words = reinterpret_cast<uint32_t*>(
            tile.panels[chunk / kRowChunks][top + 8 * r + row]);
        words[(chunk % kRowChunks ^ row) * kQuad + Lane() % kQuad] =
            scores.words[chunk / 2][chunk % 2 * 2 + r];
      }
    }
  }

  // Starts d_q = (64 columns of `d_scores`, from `query`)ᵀ · (64 of `k`, from
  // `col`).
  static __device__ __forceinline__ void StartQueryGradient(
      QuerySums::Sums& d_q, const ScoreTile& d_scores, int query,
      const SwizzledTile<T, kKeys, D>& k, int col) {
    Pin(d_q);
    WgmmaFence();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16)
      WgmmaFromShared<T, kBoxSide, /*kMnMajor=*/true, /*kLeftMnMajor=*/true>(
          d_q.tiles[0][0], d_scores.MnMajor(key, query), k.MnMajor(key, col),
          key > 0);
    WgmmaCommit();
  }

  __device__ __forceinline__ void Send(int consumer, QuerySums::Sums& d_q,
                                       int index, int earlier_tiles) {
    shared.messages[consumer].Share(turn, [&](QuerySumsMessage& message) {
      const unsigned thread = threadIdx.x % kWarpgroupThreads;
#pragma unroll
      for (int i = 0; i < QuerySums::kVectors; ++i) {
        const float(&own)[4] = d_q.tiles[0][i];
        message.sums.vectors[i][thread] =
            Narrow<float>(Floats<4>{{own[0], own[1], own[2], own[3]}});
      }
      if (thread != 0) return;
      message.index = index;
      message.earlier_tiles = earlier_tiles;
    });
  }

  __device__ __forceinline__ void Consume(const Piece& piece,
                                          uint32_t piece_turn, int consumer) {
    const int top = consumer * kWarpgroupRows;
    const int first = piece.first + top + WarpTop();
    // Of d_q the consumers take half of the queries each, or of the columns.
    const int own_query = kQueries > kBoxSide ? top : 0;
    const int own_col = top - own_query;
    WarpgroupSums<D> d_k;
    WarpgroupSums<D> d_v;

    const Keys& keys = shared.keys.Acquire(piece_turn);
    ForEachStep(piece, [&](int head, int query) {
      const Stage& stage = shared.stages.Acquire(turn);
      const auto& [q, d_out] = stage.tiles;
      RoundedSums<T, kQueries> weights;
      RoundedSums<T, kQueries> d_scores;
      stage.Differentiate(shared.stages, turn, keys, {top, first, query},
                          a.scale * kLog2E, weights, d_scores);
      shared.d_scores.Share(turn, [&](ScoreTile& tile) {
        WriteScores(d_scores, top + WarpTop(), tile);
      });
      StartAddingProduct(d_v, weights, d_out);
      QuerySums::Sums d_q;
      StartQueryGradient(d_q, shared.d_scores.Acquire(turn), own_query,
                         keys.first, own_col);
      StartAddingProduct(d_k, d_scores, q);
      AwaitSums<1>(d_v, d_q);
      shared.d_scores.Release(turn);
      Send(consumer, d_q,
           QuerySums::IndexOf<D>(a.padded_tokens, head, query + own_query,
                                 own_col),
           EarlierKeyTiles(HopperFusedTiling(D), piece.first,
                           stage.stats[0].first_key[0]));
      AwaitSums<0>(d_k);
      shared.stages.Release(turn++);
    });
    shared.keys.Release(piece_turn);
    StoreSums(d_k, a.scale, Head<T>(a, a.d_k, piece.head), first);
    StoreSums(d_v, 1, Head<T>(a, a.d_v, piece.head), first);
  }

  __device__ __forceinline__ void Finish(int consumer) {
    shared.messages[consumer].Share(turn, [](QuerySumsMessage& message) {
      if (threadIdx.x % kWarpgroupThreads == 0)
        message.index = QuerySumsMessage::kNoMore;
    });
  }

  // A thread for each consumer, which so need not wait for its turn itself. The
  // first tile overwrites the sums, so they need no clearing.
  __device__ __forceinline__ void AddSums() {
    if (Lane() != 0 || Warp() > kConsumers) return;
    auto& messages = shared.messages[Warp() - 1];
#pragma unroll 1
    for (;; ++turn) {
      const QuerySumsMessage& message = messages.Acquire(turn);
      const int index = message.index;
      if (index == QuerySumsMessage::kNoMore) return;
      const uint32_t earlier = message.earlier_tiles;
      WaitForCount(a.added_tiles + index, earlier);
      StartBulkStore(a.sums + index, &message.sums, sizeof(QuerySums),
                     /*add=*/earlier > 0);
      WaitForBulkReads();
      messages.ReleaseAlone(turn);
      WaitForBulkWrites();
      PublishCount(a.added_tiles + index, earlier + 1);
    }
  }

  const HopperFusedArgs<T>& a;
  Shared& shared;
  uint32_t turn = 0;  // Counts steps, and so the turns of all rings but `keys`.
};

template <typename T, int D>
__global__ void __launch_bounds__(kHopperThreads, 1)
    HopperFusedGradientKernel(const __grid_constant__ HopperFusedArgs<T> a) {
  RunPieces<HopperFusedGradients<T, D>>(a, a.schedule);
}

// A block for 64 queries of a head. It reads 4 bytes an element, and writes 2.
template <typename T, int D>
__global__ void __launch_bounds__(kWarpgroupThreads)
    RoundQuerySumsKernel(const __grid_constant__ HopperFusedArgs<T> a) {
  const int first = static_cast<int>(blockIdx.x) * kBoxSide;
  const auto head = static_cast<int>(blockIdx.y);
  const QuerySums* sums =
      a.sums + QuerySums::IndexOf<D>(a.padded_tokens, head, first, 0);
  WarpgroupSums<D> d_q;
#pragma unroll
  for (int i = 0; i < D / kChunk; ++i) {
    const Floats<4> own =
        Widen(Load(&sums[i / QuerySums::kVectors]
                        .vectors[i % QuerySums::kVectors][threadIdx.x]));
#pragma unroll
    for (int j = 0; j < 4; ++j) d_q.tiles[0][i][j] = own[j];
  }
  StoreSums(d_q, a.scale, Head<T>(a, a.d_q, head), first + WarpTop());
}

// Where a pass over so many query heads keeps its sums, then its stats, and
// then its counters.
struct FusedLayout {
  FusedLayout(const AttentionForward& op, int64_t heads)
      : tiles(heads * RoundUp(op.q.rows, kBlockRows) / kBoxSide),
        sums(tiles * PaddedHeadSize(op.head_size) / kBoxSide) {}

  int64_t stats_offset() const { return sums * int64_t{sizeof(QuerySums)}; }
  int64_t counters_offset() const {
    return stats_offset() + tiles * int64_t{sizeof(SoftmaxStatsTile)};
  }
  int64_t bytes() const {
    return counters_offset() + sums * int64_t{sizeof(uint32_t)};
  }

  int64_t tiles;  // Of 64 queries.
  int64_t sums;
};

template <typename T, int D>
cudaError_t RunFusedPass(const AttentionBackward& op, std::byte* room,
                         const Queue& queue) {
  const AttentionForward& in = op.forward;
  const int64_t heads = in.q.cols / in.head_size;
  const FusedLayout layout(in, heads);
  const Tensor counters = Tensor::Dense(room + layout.counters_offset(),
                                        DType::kI32, 1, layout.sums);
  HopperFusedArgs<T> args{{},
                          {op, HopperFusedTiling(D), queue},
                          reinterpret_cast<QuerySums*>(room),
                          counters.As<uint32_t>()};
  if (const cudaError_t error = args.Describe(op, room + layout.stats_offset()))
    return error;
  if (const cudaError_t error =
          cudaMemsetAsync(counters.data, 0, counters.bytes(), queue.stream))
    return error;
  if (const cudaError_t error = PlanSchedules(in, queue, args.schedule))
    return error;
  if (const cudaError_t error = WriteSoftmaxStats(op, args.stats, queue))
    return error;
  if (const cudaError_t error = Launch(
          queue, HopperFusedGradientKernel<T, D>,
          PersistentGridOf<HopperFusedGradients<T, D>>(args.schedule, queue),
          args))
    return error;
  return Launch(queue, RoundQuerySumsKernel<T, D>,
                {.blocks = CeilDiv(in.q.rows, kBoxSide),
                 .blocks_y = heads,
                 .threads = kWarpgroupThreads},
                args);
}

// The same op for some of its key heads, and the query heads that share them.
AttentionBackward OfKeyHeads(AttentionBackward op, Range key_heads) {
  AttentionForward& in = op.forward;
  const int64_t group = in.q.cols / in.k.cols;
  const auto narrow = [&](Tensor& tensor, int64_t cols_each) {
    tensor =
        tensor.Cols({key_heads.begin * cols_each, key_heads.end * cols_each});
  };
  for (Tensor* t : {&in.q, &in.out, &op.d_out, &op.d_q})
    narrow(*t, group * in.head_size);
  for (Tensor* t : {&in.k, &in.v, &op.d_k, &op.d_v}) narrow(*t, in.head_size);
  narrow(in.log_sum_exp, group);
  return op;
}

}  // namespace

// It takes as many key heads at a time as the workspace has room for.
cudaError_t RunHopperFused(const AttentionBackward& op, const Queue& queue) {
  const AttentionForward& in = op.forward;
  const int64_t key_heads = in.k.cols / in.head_size;
  const int64_t bytes_each = FusedLayout(in, in.q.cols / in.k.cols).bytes();
  std::byte* room = op.workspace.data;
  int64_t at_once = op.workspace.bytes() / bytes_each;
  // The padding of a few tokens, or of narrow heads, can outgrow it.
  if (at_once == 0) {
    room = queue.scratch + Schedule::kFreeOffset;
    at_once = (kScratchBytes - Schedule::kFreeOffset) / bytes_each;
  }
  return WithHeadSize(in, [&]<typename T, int D>(Instance<T, D>) {
    if constexpr (D <= kMostFusedHeadSize) {
      if (at_once > 0) {
        const int64_t passes = CeilDiv(key_heads, at_once);
        cudaError_t error = cudaSuccess;
        for (int64_t i = 0; i < passes && error == cudaSuccess; ++i)
          error = RunFusedPass<T, D>(
              OfKeyHeads(op, EvenPart(key_heads, passes, i)), room, queue);
        return error;
      }
    }
    return RunHopper(op, queue);
  });
}

}  // namespace lockstep::cuda
