// A block takes 128 queries of one head past their keys, a tile at a time, and
// keeps the softmax's running maximum, its sum and the output in registers.
// Values arrive while scores are computed, and the next keys while they are
// applied. Tiles that the mask hides whole are never loaded.
#include "kernels/cuda/attention/flash_tiles.h"

namespace lockstep::cuda {
namespace {

// With two 16-row tiles a warp, each operand read from shared memory feeds four
// Tensor Core instructions; with one, shared memory would set the pace. Heads
// of 256 leave registers for only one.
template <typename T, int D>
struct ForwardTiles {
  static constexpr int kWarpRows = D == 256 ? 16 : 32;
  static constexpr int kQueries = kFlashWarps * kWarpRows;
  static constexpr int kKeys = D == 64 ? 64 : 32;

  Tile<T, kQueries, D> q;
  Tile<T, kKeys, D> k;
  Tile<T, kKeys, D> v;
};

template <typename T, int D>
__global__ void __launch_bounds__(kFlashThreads)
    FlashForwardKernel(const AttentionArgs<T> a) {
  using Tiles = ForwardTiles<T, D>;
  constexpr int kWarpRows = Tiles::kWarpRows;
  constexpr int kKeys = Tiles::kKeys;
  auto& tiles = *reinterpret_cast<Tiles*>(SharedMemory());
  // Late queries have the most keys, so they start first.
  const int first =
      static_cast<int>(gridDim.x - 1 - blockIdx.x) * Tiles::kQueries;
  if (a.IsDone(first)) return;
  const auto head = static_cast<int>(blockIdx.y);
  const int top = Warp() * kWarpRows;
  const Head<T> keys(a, a.k, head / a.group);
  const Head<T> values(a, a.v, head / a.group);
  const Visibility<kWarpRows> visibility(a, first + top);
  const int end = min(first + Tiles::kQueries, a.tokens);
  int key = a.FirstKey(first) / kKeys * kKeys;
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

bool FlashSupports(const AttentionForward& op) {
  return SizeOf(op.q.dtype) == 2 && op.head_size <= kMaxHeadSize &&
         op.head_size % kChunk == 0 &&
         Vectorizes(kChunk, {op.q, op.k, op.v, op.out});
}

cudaError_t RunFlash(const AttentionForward& op, const Queue& queue,
                     const int32_t* done_tokens) {
  return WithHeadSize(op, [&]<typename T, int D>(Instance<T, D>) {
    auto args = AttentionArgs<T>::Of(op);
    args.done_tokens = done_tokens;
    return Launch(queue, FlashForwardKernel<T, D>,
                  {.blocks = CeilDiv(op.q.rows, ForwardTiles<T, D>::kQueries),
                   .blocks_y = op.q.cols / op.head_size,
                   .threads = kFlashThreads,
                   .shared_bytes = sizeof(ForwardTiles<T, D>)},
                  args);
  });
}

}  // namespace lockstep::cuda
