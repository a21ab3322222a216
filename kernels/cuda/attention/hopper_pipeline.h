// How a block of Hopper attention is organised. It stays on its multiprocessor
// and takes one piece of work after another. One thread of its first warpgroup,
// the producer, copies tiles into rings; the other two warpgroups, the
// consumers, do the arithmetic.
#pragma once

#include "kernels/cuda/attention/hopper_tiles.h"

namespace lockstep::cuda {

inline constexpr int kWarpgroupThreads = 4 * kWarpSize;
inline constexpr int kConsumers = 2;
inline constexpr int kHopperThreads = (1 + kConsumers) * kWarpgroupThreads;
inline constexpr int kBlockRows = kConsumers * kWarpgroupRows;

// Threads start with 168 each. The producer's spare ones go to the consumers.
inline constexpr int kProducerRegisters = 24;
inline constexpr int kConsumerRegisters = 240;

// 0 or 1, or -1 for the producer's warpgroup. The shuffle tells the compiler
// that a warp agrees on it, which keeps descriptors in uniform registers.
__device__ __forceinline__ int ConsumerIndex() {
  return __shfl_sync(kWholeWarp,
                     static_cast<int>(threadIdx.x / kWarpgroupThreads), 0) -
         1;
}

// Where this warp's rows start among its warpgroup's 64.
__device__ __forceinline__ int WarpTop() { return Warp() % 4 * 16; }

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

  // The same where a slot is one tile.
  __device__ __forceinline__ void Fetch(uint32_t turn, const CUtensorMap& map,
                                        int head, int first) {
    Fill(turn, Slot::kBytes, [&](Slot& tile, Barrier& landed) {
      tile.Fetch(map, head, first, landed);
    });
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
    if (Lane() == 0) Arrive(released[turn % kSlots]);
  }

  __device__ void InitBarriers() {
    for (int i = 0; i < kSlots; ++i) {
      InitBarrier(filled[i], 1);
      InitBarrier(released[i], kConsumers * kWarpgroupThreads / kWarpSize);
    }
  }

  Slot slots[kSlots];
  Barrier filled[kSlots];
  Barrier released[kSlots];
};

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

// A tile of one head's queries, or of its keys.
struct Piece {
  int first;  // Token.
  int head;
  uint32_t turn;  // How many pieces the block has taken before it.
};

// Deals the pieces to the blocks. Which block takes one has no effect on its
// result.
//
// A tile's cost depends on its place in its sequence. So pieces are lined up by
// cost and dealt back and forth, which makes blocks end together. To keep the
// streaming operands in the L2 cache, that is done for a section of the
// (sequence, head) pairs at a time, with the costs rising and falling in turn.
template <int kRows>
class Schedule {
 public:
  // `stream_cols` is the width of what streams past one of the `heads`.
  Schedule(const AttentionForward& op, int64_t heads, int64_t stream_cols,
           bool late_tiles_cost_more)
      : length_(op.sequence_length),
        heads_(heads),
        pairs_(op.q.rows / length_ * heads),
        places_(CeilDiv(length_, kRows)),
        late_tiles_cost_more_(late_tiles_cost_more) {
    constexpr int64_t kCachedBytes = 24 << 20;  // Half of an H100's.
    section_pairs_ = std::clamp<int64_t>(
        kCachedBytes / (2 * stream_cols * length_), 1, pairs_);
    last_section_ = (pairs_ - 1) / section_pairs_;
  }

  Grid GridOn(const Queue& queue, int64_t shared_bytes) const {
    return {.blocks = std::min<int64_t>(
                pairs_ * places_,
                queue.multiprocessors - queue.reserved_multiprocessors),
            .threads = kHopperThreads,
            .shared_bytes = shared_bytes};
  }

  template <typename Function>
  __device__ __forceinline__ void ForOwnPieces(Function function) const {
    uint32_t turn = 0;
#pragma unroll 1
    for (uint32_t round = 0;; ++round) {
      const uint32_t index =
          round * gridDim.x +
          (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
      if (index >= pairs_ * places_) return;
      const uint32_t section = index / (section_pairs_ * places_);
      const uint32_t start = section * section_pairs_;
      const uint32_t size = min(section_pairs_, pairs_ - start);
      const uint32_t within = index - start * places_;
      const uint32_t pair = start + within % size;
      // A tile belongs to the sequence in which it starts.
      const uint32_t begin = (pair / heads_ * length_ + kRows - 1) / kRows;
      const uint32_t end = ((pair / heads_ + 1) * length_ + kRows - 1) / kRows;
      const uint32_t place = within / size;
      if (place >= end - begin) continue;
      const bool falling = (last_section_ - section) % 2 == 0;
      const uint32_t tile =
          falling == late_tiles_cost_more_ ? end - 1 - place : begin + place;
      function(Piece{static_cast<int>(tile * kRows),
                     static_cast<int>(pair % heads_), turn++});
    }
  }

 private:
  uint32_t length_;
  uint32_t heads_;
  uint32_t pairs_;
  uint32_t places_;  // The most tiles that start in one sequence.
  uint32_t section_pairs_;
  uint32_t last_section_;
  bool late_tiles_cost_more_;
};

// A kernel's body. For each of the block's pieces, the first
// Work::kProducerThreads threads call Work::Produce, and each consumer
// Work::Consume with its own index.
template <typename Work, typename Args, int kRows>
__device__ __forceinline__ void RunPieces(const Args& args,
                                          const Schedule<kRows>& schedule) {
  Work work{args, Work::Shared::SetUp()};
  const int consumer = ConsumerIndex();
  if (consumer < 0) {
    LowerRegisterLimit<kProducerRegisters>();
    if (threadIdx.x >= Work::kProducerThreads) return;
    schedule.ForOwnPieces([&](const Piece& piece) { work.Produce(piece); });
  } else {
    RaiseRegisterLimit<kConsumerRegisters>();
    schedule.ForOwnPieces(
        [&](const Piece& piece) { work.Consume(piece, consumer); });
  }
}

// For the kernels that own queries. The heads of a group share their keys and
// values.
inline Schedule<kBlockRows> ScheduleQueries(const AttentionForward& op) {
  const int64_t heads = op.q.cols / op.head_size;
  return {op, heads, CeilDiv(2 * op.k.cols, heads),
          /*late_tiles_cost_more=*/true};
}

// The tiles of keys that a block's queries see: `begin`, and on up to `end`.
template <int kKeys>
struct KeyRange {
  template <typename T>
  __device__ KeyRange(const AttentionArgs<T>& a, int first_query)
      : begin(a.FirstKey(first_query) / kKeys * kKeys),
        end(min(first_query + kBlockRows, a.tokens)) {}

  int begin;
  int end;
};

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
