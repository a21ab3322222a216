// How the Hopper matmul finds a tile's sums. One thread copies the operands
// into a ring, 128 bytes of K at a time. The two consumers take every other
// tile, and have the Tensor Cores in turn, so that one's epilogue runs beside
// the other's matmul.
#pragma once

#include "kernels/cuda/matmul/hopper_schedule.h"
#include "kernels/cuda/tensor_cores/ring.h"

namespace lockstep::cuda {

// A warpgroup's 128 x 128, as two wgmmas' results. They take alternate runs of
// 8 rows, so that each warp has 32 adjacent rows, as its writes in FP8 need.
struct TileSums {
  static constexpr int kOwnRows = 4;

  // Where a lane's rows are in the tile. They are 8 apart.
  static __device__ int Row(int r) {
    return Warp() % 4 * kWarpSize + 8 * r + Lane() / kQuad;
  }

  __device__ float& operator()(int r, int c) { return halves[r % 2](r / 2, c); }

  WarpgroupSums<kMatMulTileSide> halves[2];
};

// One step of K. FP8 values are copied and addressed in pairs, so their layout
// is that of 16-bit ones. `b` has K along its rows, unless it is kMnMajor.
template <bool kMnMajor>
struct MatMulStage {
  using Tall = SwizzledTile<uint16_t, kMatMulTileSide, kBoxSide>;
  using Wide = SwizzledTile<uint16_t, kBoxSide, kMatMulTileSide>;
  static constexpr int kBytes = 2 * Tall::kBytes;

  // The descriptors of the operands from the `k`-th pair of bytes on. In a's,
  // the step to the next 8 rows is doubled.
  __device__ uint64_t A(int half, int k) const {
    return a.KMajor(8 * half, k) + (uint64_t{8 * kBoxRowBytes / 16} << 32);
  }
  __device__ uint64_t B(int k) const {
    return kMnMajor ? b.MnMajor(k, 0) : b.KMajor(0, k);
  }

  Tall a;
  std::conditional_t<kMnMajor, Wide, Tall> b;
};

struct MatMulOperands {
  cudaError_t Describe(const MatMul& op, const RowGroups& groups) {
    const auto in_pairs = [](Tensor t) {
      t.cols = t.cols * SizeOf(t.dtype) / 2;
      t.stride = t.stride * SizeOf(t.dtype) / 2;
      return t;
    };
    const Tensor left = in_pairs(op.a);
    const Tensor right = in_pairs(op.b);
    steps = static_cast<int>(CeilDiv(left.cols, kBoxSide));
    second_box_offset = op.epilogue == MatMul::Epilogue::kGated
                            ? static_cast<int>(op.b.rows / 2)
                            : kBoxSide;
    const cudaError_t error = MapHeads(left, /*head_size=*/left.cols, a);
    if (error != cudaSuccess) return error;
    return MapStack({right, groups.count, groups.spacing}, b);
  }

  CUtensorMap a, b;
  int steps;
  // Along N. Under kGated, a tile has 64 gates and the 64 values that they
  // gate.
  int second_box_offset;
};

// Left is the type of `a`. Forward, `b` is a weight as it is stored. Backward
// it is too, and so has K down its columns, except in FP8, which has a
// transposed copy.
template <typename Left, bool kForward>
class MatMulMainloop {
 public:
  static constexpr bool kFp8 = sizeof(Left) == 1;
  static constexpr bool kMnMajor = !kForward && !kFp8;
  using Stage = MatMulStage<kMnMajor>;

  struct Shared {
    // 192 KiB, which leaves the epilogue's loads some L1 cache.
    Ring<Stage, 6> ring;
    // A phase of a consumer's ends when the other has all of its operands.
    Barrier may_multiply[kConsumers];
  };

  // The whole block calls it.
  __device__ explicit MatMulMainloop(const MatMulOperands& operands)
      : operands_(operands),
        shared_(*reinterpret_cast<Shared*>(SharedMemory())) {
    constexpr int kWarps = kWarpgroupThreads / kWarpSize;
    if (threadIdx.x == 0) {
      shared_.ring.InitBarriers(/*reading_warps=*/kWarps);
      for (Barrier& barrier : shared_.may_multiply)
        InitBarrier(barrier, kWarps);
    }
    __syncthreads();
  }

  // A box may reach into the next group's rows, whose sums are not stored. Past
  // K's end both operands arrive as zeros.
  __device__ __forceinline__ void Produce(const MatMulTile& tile,
                                          uint32_t number) {
    uint32_t turn = number * operands_.steps;
#pragma unroll 1
    for (int k = 0; k < operands_.steps * kBoxSide; k += kBoxSide) {
      shared_.ring.Fill(
          turn++, Stage::kBytes, [&](Stage& stage, Barrier& landed) {
#pragma unroll
            for (int box = 0; box < 2; ++box) {
              const int n = tile.col + box * operands_.second_box_offset;
              CopyBox(stage.a.panels[0][box * kBoxSide], operands_.a, k, 0,
                      tile.row + box * kBoxSide, landed);
              if constexpr (kMnMajor) {
                CopyBox(stage.b.panels[box], operands_.b, n, k, tile.group,
                        landed);
              } else {
                CopyBox(stage.b.panels[0][box * kBoxSide], operands_.b, k, n,
                        tile.group, landed);
              }
            }
          });
    }
  }

  // Adds the block's `number`-th tile to `sums`.
  __device__ __forceinline__ void Consume(uint32_t number, TileSums& sums) {
    const uint32_t first = number * operands_.steps;
    // Sooner, a slot's phase could be mistaken for one of an earlier round.
    if (number > 0)
      WaitForPhase(shared_.may_multiply[number % 2], (number - 1) / 2 % 2);
    if constexpr (kFp8 && !kForward) {
      SumInFp32(first, sums);
      PassTheTurn(number);
    } else {
      StartSums(first, sums);
      PassTheTurn(number);
      AwaitSums<0>(sums.halves[0], sums.halves[1]);
      shared_.ring.Release(first + operands_.steps - 1);
    }
  }

 private:
  static __device__ __forceinline__ void Start(
      WarpgroupSums<kMatMulTileSide>& sums, const Stage& stage, int half, int k,
      bool accumulate) {
    float* d = sums.tiles[0][0];
    if constexpr (kFp8) {
      WgmmaInFp8<Left>(d, stage.A(half, k), stage.B(k), accumulate);
    } else {
      WgmmaFromShared<Left, kMatMulTileSide, kMnMajor>(d, stage.A(half, k),
                                                       stage.B(k), accumulate);
    }
  }

  // Leaves the last step running, and holding its slot.
  __device__ __forceinline__ void StartSums(uint32_t first, TileSums& sums) {
    Pin(sums.halves[0]);
    Pin(sums.halves[1]);
    uint32_t turn = first;
#pragma unroll 1
    do {
      const Stage& stage = shared_.ring.Acquire(turn);
      WgmmaFence();
#pragma unroll
      for (int k = 0; k < kBoxSide; k += 16) {
        Start(sums.halves[0], stage, 0, k, /*accumulate=*/true);
        Start(sums.halves[1], stage, 1, k, /*accumulate=*/true);
      }
      WgmmaCommit();
      WgmmaWait<1>();
      if (turn != first) shared_.ring.Release(turn - 1);
    } while (++turn != first + operands_.steps);
  }

  // FP8 Tensor Cores keep only about 14 bits of a sum, so each step's is added
  // in FP32 here. The backward epilogue's traffic takes as long as that does.
  __device__ __forceinline__ void SumInFp32(uint32_t first, TileSums& sums) {
    WarpgroupSums<kMatMulTileSide> part;
#pragma unroll 1
    for (uint32_t turn = first; turn != first + operands_.steps; ++turn) {
      const Stage& stage = shared_.ring.Acquire(turn);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Pin(part);
        WgmmaFence();
#pragma unroll
        for (int k = 0; k < kBoxSide; k += 16)
          Start(part, stage, half, k, k > 0);
        WgmmaCommit();
        AwaitSums<0>(part);
        part.ForEach(
            [&](int r, int c, float sum) { sums.halves[half](r, c) += sum; });
        Pin(sums.halves[half]);
      }
      shared_.ring.Release(turn);
    }
  }

  __device__ __forceinline__ void PassTheTurn(uint32_t number) {
    __syncwarp();
    if (Lane() == 0) Arrive(shared_.may_multiply[(number + 1) % 2]);
  }

  const MatMulOperands& operands_;
  Shared& shared_;
};

}  // namespace lockstep::cuda
