// How a block of Hopper attention is organised. It stays on its multiprocessor
// and takes one piece of work after another.
#pragma once

#include "kernels/cuda/attention/hopper_tiles.h"
#include "kernels/cuda/counter_ptx.h"
#include "kernels/cuda/tensor_cores/ring.h"

namespace lockstep::cuda {

inline constexpr int kBlockRows = kConsumers * kWarpgroupRows;

// Threads start with 168 each. The producer's spare ones go to the consumers.
inline constexpr int kProducerRegisters = 24;
inline constexpr int kConsumerRegisters = 240;

// Where this warp's rows start among its warpgroup's 64.
__device__ __forceinline__ int WarpTop() { return Warp() % 4 * 16; }

// A block's shared memory: the operands that stay for a whole piece, and those
// that stream past them.
template <typename Resident, typename Streaming>
struct Rings {
  // The whole block calls it first.
  static __device__ Rings& SetUp() {
    auto& rings = *reinterpret_cast<Rings*>(SharedMemory());
    if (threadIdx.x == 0) {
      rings.resident.InitBarriers();
      rings.streaming.InitBarriers();
    }
    __syncthreads();
    return rings;
  }

  Resident resident;
  Streaming streaming;
};

// Tells the consumers which pieces the producer has taken. It follows the
// kernel's own rings in shared memory.
using PieceRing = Ring<Piece, 2>;

template <typename Work>
Grid PersistentGridOf(const Schedule& schedule, const Queue& queue) {
  return {.blocks = schedule.PersistentBlocks(queue),
          .threads = kHopperThreads,
          .shared_bytes = sizeof(typename Work::Shared) + sizeof(PieceRing)};
}

// Work whose blocks add to the same sums in turn. The other warps of the
// producer's warpgroup call AddSums, and each consumer ends with Finish.
template <typename Work>
concept AddsInOrder = requires(Work work) {
  work.AddSums();
};

// A kernel's body. For each piece that the block takes, the producer calls
// Work::Produce and each consumer Work::Consume, with the number of pieces that
// it took before.
template <typename Work, typename Args>
__device__ __forceinline__ void RunPieces(const Args& args,
                                          const Schedule& schedule) {
  auto& pieces = *reinterpret_cast<PieceRing*>(SharedMemory() +
                                               sizeof(typename Work::Shared));
  if (threadIdx.x == 0) pieces.InitBarriers();
  Work work{args, Work::Shared::SetUp()};
  const int consumer = ConsumerIndex();
  if (consumer < 0) {
    LowerRegisterLimit<kProducerRegisters>();
    if constexpr (AddsInOrder<Work>) {
      if (Warp() > 0) return work.AddSums();
    }
    if (threadIdx.x != 0) return;
    // A piece that others wait for must not go to a block that has yet to
    // start, and might find no room until they have ended.
    const bool deals_first = !AddsInOrder<Work>;
    uint32_t number =
        deals_first ? blockIdx.x : FetchAndIncrement(schedule.taken());
#pragma unroll 1
    for (uint32_t turn = 0;; ++turn) {
      // Read back from the ring, since the producer has few registers.
      const Piece& piece = pieces.Put(turn, LoadPiece(schedule, number));
      if (!piece.exists()) return;
      work.Produce(piece, turn);
      // Only now, when the block is about to be free. Timing decides who gets
      // which number, but no sum depends on that.
      number =
          (deals_first ? gridDim.x : 0) + FetchAndIncrement(schedule.taken());
    }
  } else {
    RaiseRegisterLimit<kConsumerRegisters>();
#pragma unroll 1
    for (uint32_t turn = 0;; ++turn) {
      const Piece piece = pieces.Acquire(turn);
      if (!piece.exists()) break;
      pieces.Release(turn);
      work.Consume(piece, turn, consumer);
    }
    if constexpr (AddsInOrder<Work>) work.Finish(consumer);
  }
}

struct QkvMaps {
  cudaError_t Describe(const AttentionForward& op) {
    for (const auto& [matrix, map] :
         {std::pair{op.q, &q}, {op.k, &k}, {op.v, &v}}) {
      if (const cudaError_t error = MapHeads(matrix, op.head_size, *map))
        return error;
    }
    return cudaSuccess;
  }

  CUtensorMap q, k, v;
};

}  // namespace lockstep::cuda
