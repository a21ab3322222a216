// How a Hopper kernel's block works. One thread of its first warpgroup, the
// producer, copies tiles into rings; the other two warpgroups, the consumers,
// do the arithmetic.
#pragma once

#include "kernels/cuda/tensor_cores/swizzled_tile.h"

namespace lockstep::cuda {

inline constexpr int kWarpgroupThreads = 4 * kWarpSize;
inline constexpr int kConsumers = 2;
inline constexpr int kHopperThreads = (1 + kConsumers) * kWarpgroupThreads;

// 0 or 1, or -1 for the producer's warpgroup. The shuffle tells the compiler
// that a warp agrees on it, which keeps descriptors in uniform registers.
__device__ __forceinline__ int ConsumerIndex() {
  return __shfl_sync(kWholeWarp,
                     static_cast<int>(threadIdx.x / kWarpgroupThreads), 0) -
         1;
}

// Slots that are filled and used in turn. The producer and the consumers each
// count the turns for themselves.
template <typename Slot, int kSlots>
struct Ring {
  // For the producer: waits for a free slot, and has copy(slot, barrier) start
  // to fill it with `bytes`.
  template <typename Copy>
  __device__ __forceinline__ void Fill(uint32_t turn, int bytes, Copy copy) {
    WaitForPhase(released[turn % kSlots], (turn / kSlots + 1) % 2);
    ArriveExpecting(filled[turn % kSlots], bytes);
    copy(slots[turn % kSlots], filled[turn % kSlots]);
  }

  // The same where the producer has the slot's contents in hand.
  __device__ __forceinline__ const Slot& Put(uint32_t turn,
                                             const Slot& contents) {
    WaitForPhase(released[turn % kSlots], (turn / kSlots + 1) % 2);
    slots[turn % kSlots] = contents;
    Arrive(filled[turn % kSlots]);
    return slots[turn % kSlots];
  }

  // The same where a slot is one tile.
  __device__ __forceinline__ void Fetch(uint32_t turn, const CUtensorMap& map,
                                        int head, int first) {
    Fill(turn, Slot::kBytes, [&](Slot& tile, Barrier& landed) {
      tile.Fetch(map, head, first, landed);
    });
  }

  // The same where whole warps fill a slot, for a wgmma or a bulk store. Each
  // has write(slot) do its part.
  template <typename Write>
  __device__ __forceinline__ void Share(uint32_t turn, Write write) {
    WaitForPhase(released[turn % kSlots], (turn / kSlots + 1) % 2);
    write(slots[turn % kSlots]);
    FenceSharedWrites();
    __syncwarp();
    if (Lane() == 0) Arrive(filled[turn % kSlots]);
  }

  __device__ __forceinline__ const Slot& Acquire(uint32_t turn) {
    WaitForPhase(filled[turn % kSlots], turn / kSlots % 2);
    return slots[turn % kSlots];
  }

  // Has `sums` computed before whatever follows. ptxas would otherwise move a
  // wait for a matmul ahead of the exponentials that should run beside it. It
  // moves nothing across a loop, such as this wait for a slot that is held.
  template <int kCols>
  __device__ __forceinline__ void ComputeFirst(WarpgroupSums<kCols>& sums,
                                               uint32_t held_turn) {
    Pin(sums);
    Acquire(held_turn);
  }

  // Each consumer warp calls it once its matmuls on the slot have ended.
  __device__ __forceinline__ void Release(uint32_t turn) {
    __syncwarp();
    if (Lane() == 0) ReleaseAlone(turn);
  }
  // For a reader that is one thread.
  __device__ __forceinline__ void ReleaseAlone(uint32_t turn) {
    Arrive(released[turn % kSlots]);
  }

  __device__ void InitBarriers(int reading_warps = kConsumers *
                                                   kWarpgroupThreads /
                                                   kWarpSize,
                               int writers = 1) {
    for (int i = 0; i < kSlots; ++i) {
      InitBarrier(filled[i], writers);
      InitBarrier(released[i], reading_warps);
    }
  }

  Slot slots[kSlots];
  Barrier filled[kSlots];
  Barrier released[kSlots];
};

}  // namespace lockstep::cuda
