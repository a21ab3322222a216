#include "kernels/cuda/attention/flash_gradients.h"

namespace lockstep::cuda {
namespace {

template <typename T, int D>
struct QueryTiles {
  static constexpr int kQueries = FlashQueryGradientTiling(D).rows;
  static constexpr int kKeys = FlashQueryGradientTiling(D).step;
  static constexpr int kWarpRows = kQueries / kFlashWarps;

  Tile<T, kQueries, D> q;
  Tile<T, kQueries, D> d_out;
  Tile<T, kKeys, D> k;
  Tile<T, kKeys, D> v;
};

// The four lanes that hold a row work out its stats, and one stores them.
template <typename T, int kRows, int D>
__device__ __forceinline__ SoftmaxStats
WriteStats(const AttentionGradientArgs<T>& a, Tile<T, kRows, D>& d_out,
           int head, int first, int row) {
  const Head<T> out(a, a.out, head);
  const int query = first + row;
  float delta = 0;
#pragma unroll
  for (int i = 0; i < D / kChunk; i += kQuad) {
    const int chunk = i + Lane() % kQuad;
    if (!out.Has(query, chunk)) continue;
    const auto values = out.matrix.template Read<kChunk>(query, chunk * kChunk);
    const Floats<kChunk> gradients = Widen(d_out.At(row, chunk));
    for (int j = 0; j < kChunk; ++j) delta += values[j] * gradients[j];
  }
  SoftmaxStats own{.delta = ReduceLanes(delta, kQuad, Plus())};
  if (query >= a.tokens) return own;
  own.log2_sum_exp = Load(a.log_sum_exp.At(query, head)) * kLog2E;
  own.first_key = a.FirstKey(query);
  if (Lane() % kQuad == 0) Store(StatsOf(a, head, query), own);
  return own;
}

template <typename T, int D>
__global__ void __launch_bounds__(kFlashThreads)
    FlashQueryGradientKernel(const FlashGradientArgs<T> a) {
  using Tiles = QueryTiles<T, D>;
  constexpr int kWarpRows = Tiles::kWarpRows;
  constexpr int kKeys = Tiles::kKeys;
  auto& tiles = *reinterpret_cast<Tiles*>(SharedMemory());
  const Piece piece = LoadPiece(a.query_schedule, blockIdx.x);
  const int first = piece.first;
  if (a.IsDone(first)) return;
  const int head = piece.head;
  const int top = Warp() * kWarpRows;
  const Head<T> keys(a, a.k, head / a.group);
  const Head<T> values(a, a.v, head / a.group);
  const Visibility<kWarpRows> visibility(a, first + top);
  const int end = piece.end;
  int key = piece.begin;
  tiles.d_out.Fetch(Head<T>(a, a.d_out, head), first);
  AwaitTiles();
  tiles.q.Fetch(Head<T>(a, a.q, head), first);
  tiles.v.Fetch(values, key);

  Fragment<kWarpRows, D> d_q;
  SoftmaxStats stats[kWarpRows / 8];
#pragma unroll
  for (int r = 0; r < d_q.kOwnRows; ++r)
    stats[r] = WriteStats(a, tiles.d_out, head, first, top + d_q.Row(r));
  const float scale = a.scale * kLog2E;
  for (; key < end; key += kKeys) {
    const bool sees = visibility.SeesAny(key, kKeys);
    AwaitTiles();
    tiles.k.Fetch(keys, key);
    Fragment<kWarpRows, kKeys> d_weights;
    if (sees) AddProductWithTranspose(d_weights, tiles.d_out, top, tiles.v);
    AwaitTiles();
    if (key + kKeys < end) tiles.v.Fetch(values, key + kKeys);
    if (!sees) continue;
    Fragment<kWarpRows, kKeys> scores;
    AddProductWithTranspose(scores, tiles.q, top, tiles.k);
    visibility.Mask(a, key, scores);
    scores.ForEach([&](int r, int c, float& score) {
      score = Exp2(score * scale - stats[r].log2_sum_exp) *
              (d_weights(r, c) - stats[r].delta);
    });
    AddProduct(d_q, scores, tiles.k);
  }
  d_q.ForEach([&](int /*r*/, int /*c*/, float& value) { value *= a.scale; });
  tiles.q.Deliver(d_q, top, Head<T>(a, a.d_q, head), first);
}

template <typename T, int D>
struct KeyTiles {
  static constexpr int kKeys = FlashKeyGradientTiling(D).rows;
  static constexpr int kQueries = FlashKeyGradientTiling(D).step;
  static constexpr int kWarpRows = kKeys / kFlashWarps;

  Tile<T, kKeys, D> k;
  Tile<T, kKeys, D> v;
  FlashQueryStage<T, kQueries, D>
      stages[2];  // One is filled while the other is used.
};

// A block takes its keys past the queries of the heads that share them. Rows
// are keys here, and columns queries.
template <typename T, int D>
__global__ void __launch_bounds__(kFlashThreads)
    FlashKeyGradientKernel(const FlashGradientArgs<T> a) {
  using Tiles = KeyTiles<T, D>;
  constexpr int kWarpRows = Tiles::kWarpRows;
  constexpr int kQueries = Tiles::kQueries;
  constexpr int kSlices = KeyGradientSlices(D);
  constexpr int kCols = D / kSlices;
  auto& tiles = *reinterpret_cast<Tiles*>(SharedMemory());
  const Piece piece = LoadPiece(a.key_schedule, blockIdx.x / kSlices);
  const int first = piece.first;
  if (!piece.exists() || a.IsDone(first)) return;
  const int key_head = piece.head;
  const auto left = static_cast<int>(blockIdx.x % kSlices) * kCols;
  const int top = Warp() * kWarpRows;
  int head = piece.first_query_head;
  tiles.k.Fetch(Head<T>(a, a.k, key_head), first);
  tiles.v.Fetch(Head<T>(a, a.v, key_head), first);
  tiles.stages[0].Fetch(a, head, first);
  const int end = piece.end;

  Fragment<kWarpRows, kCols> d_k;
  Fragment<kWarpRows, kCols> d_v;
  const float scale = a.scale * kLog2E;
  const int end_head = head + piece.query_heads;
  for (int next = first, turn = 0; head < end_head; turn ^= 1) {
    const int query = next;
    next += kQueries;
    if (next == end) {
      next = first;
      ++head;
    }
    AwaitTiles();
    if (head < end_head) tiles.stages[turn ^ 1].Fetch(a, head, next);
    auto& stage = tiles.stages[turn];
    if (query + kQueries <= first + top ||
        stage.stats[0].first_key >= first + top + kWarpRows)
      continue;

    Fragment<kWarpRows, kQueries> weights;
    AddProductWithTranspose(weights, tiles.k, top, stage.q);
    stage.Weigh(weights, first + top, query, scale);
    AddProduct(d_v, weights, stage.d_out, left);
    Fragment<kWarpRows, kQueries> d_scores;
    AddProductWithTranspose(d_scores, tiles.v, top, stage.d_out);
    stage.Differentiate(d_scores, weights);
    AddProduct(d_k, d_scores, stage.q, left);
  }
  if (piece.parts > 1)
    return StoreKeyPart(a, piece, first + top, left, d_k, d_v);
  d_k.ForEach([&](int /*r*/, int /*c*/, float& value) { value *= a.scale; });
  tiles.k.Deliver(d_k, top, Head<T>(a, a.d_k, key_head), first, left);
  tiles.v.Deliver(d_v, top, Head<T>(a, a.d_v, key_head), first, left);
}

}  // namespace

bool SuitsTensorCores(const AttentionBackward& op) {
  return SuitsTensorCores(op.forward) &&
         Vectorizes(kChunk, {op.d_out, op.d_q, op.d_k, op.d_v}) &&
         Vectorizes(kMostlyFp32, {op.workspace});
}

cudaError_t RunFlash(const AttentionBackward& op, const Queue& queue,
                     const int32_t* done_tokens) {
  return WithHeadSize(op.forward, [&]<typename T, int D>(Instance<T, D>) {
    return RunGradientKernels<T>(
        op, queue, kFlashThreads,
        {FlashQueryGradientKernel<T, D>, FlashQueryGradientTiling(D),
         sizeof(QueryTiles<T, D>)},
        {FlashKeyGradientKernel<T, D>, FlashKeyGradientTiling(D),
         sizeof(KeyTiles<T, D>), KeyGradientSlices(D)},
        done_tokens);
  });
}

}  // namespace lockstep::cuda
