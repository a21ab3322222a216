// A block takes 128 queries of one head past their keys, a tile at a time, and
// keeps the softmax's running maximum, its sum and the output in registers.
// Values arrive while scores are computed, and the next keys while they are
// applied. Tiles that the mask hides whole are never loaded.
#include "kernels/cuda/attention/flash_tiles.h"

namespace lockstep::cuda {
namespace {

template <typename T>
struct FlashForwardArgs : AttentionArgs<T> {
  Schedule schedule;
};

template <typename T, int D>
struct ForwardTiles {
  static constexpr int kQueries = FlashForwardTiling(D).rows;
  static constexpr int kKeys = FlashForwardTiling(D).step;
  static constexpr int kWarpRows = kQueries / kFlashWarps;

  Tile<T, kQueries, D> q;
  Tile<T, kKeys, D> k;
  Tile<T, kKeys, D> v;
};

template <typename T, int D>
__global__ void __launch_bounds__(kFlashThreads)
    FlashForwardKernel(const FlashForwardArgs<T> a) {
  using Tiles = ForwardTiles<T, D>;
  constexpr int kWarpRows = Tiles::kWarpRows;
  constexpr int kKeys = Tiles::kKeys;
  auto& tiles = *reinterpret_cast<Tiles*>(SharedMemory());
  const Piece piece = LoadPiece(a.schedule, blockIdx.x);
  const int first = piece.first;
  if (a.IsDone(first)) return;
  const int head = piece.head;
  const int top = Warp() * kWarpRows;
  const Head<T> keys(a, a.k, head / a.group);
  const Head<T> values(a, a.v, head / a.group);
  const Visibility<kWarpRows> visibility(a, first + top);
  const int end = piece.end;
  int key = piece.begin;
  tiles.q.Fetch(Head<T>(a, a.q, head), first);
  tiles.k.Fetch(keys, key);

  Fragment<kWarpRows, D> out;
  RunningSoftmax<kWarpRows> softmax;
  for (; key < end; key += kKeys) {
    const bool sees = visibility.SeesAny(key, kKeys);
    AwaitTiles();
    tiles.v.Fetch(values, key);
    Fragment<kWarpRows, kKeys> scores;
    if (sees) AddProductWithTranspose(scores, tiles.q, top, tiles.k);
    AwaitTiles();
    if (key + kKeys < end) tiles.k.Fetch(keys, key + kKeys);
    if (!sees) continue;
    visibility.Mask(a, key, scores);
    softmax.Absorb(scores, a.scale * kLog2E);
    softmax.Rescale(out);
    AddProduct(out, scores, tiles.v);
  }

  softmax.Finish(a, head, first + top, out);
  tiles.q.Deliver(out, top, Head<T>(a, a.out, head), first);
}

}  // namespace

bool SuitsTensorCores(const AttentionForward& op) {
  return SizeOf(op.q.dtype) == 2 && op.head_size <= kMaxHeadSize &&
         op.head_size % kChunk == 0 && op.q.rows <= kMostFlashTokens &&
         Vectorizes(kChunk, {op.q, op.k, op.v, op.out});
}

cudaError_t RunFlash(const AttentionForward& op, const Queue& queue,
                     const int32_t* done_tokens) {
  return WithHeadSize(op, [&]<typename T, int D>(Instance<T, D>) {
    FlashForwardArgs<T> args{AttentionArgs<T>::Of(op),
                             {op, FlashForwardTiling(D), queue}};
    args.done_tokens = done_tokens;
    if (const cudaError_t error = PlanSchedules(op, queue, args.schedule))
      return error;
    return Launch(queue, FlashForwardKernel<T, D>,
                  {.blocks = args.schedule.most_pieces(),
                   .threads = kFlashThreads,
                   .shared_bytes = sizeof(ForwardTiles<T, D>)},
                  args);
  });
}

}  // namespace lockstep::cuda
