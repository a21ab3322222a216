// The grouped matmuls on mma.sync. Each of a block's four warps has a quarter
// of its tile, and cp.async keeps two steps of the operands in flight. Tiles of
// 128 x 128 are for work that the Tensor Cores bound. Those of 64 x 64 are for
// adapters and for decoding, which only stream one operand, and need more
// blocks to do it. A sum takes its terms in the same order in both.
#include "kernels/cuda/matmul/grouped_kernels.h"
#include "kernels/cuda/matmul/grouped_tiles.h"
#include "kernels/cuda/tensor_cores/fragment.h"

namespace lockstep::cuda {
namespace {

constexpr int kMmaThreads = 4 * kWarpSize;
// 48 KiB, so that two blocks fit every GPU's multiprocessor.
constexpr int kMmaStages = 3;
constexpr int kMmaPanelElements = 4096;

// One step of an operand, for kSide of the result's rows or columns. It lies as
// it does in memory, where kKMajor has the sum's index along the rows.
template <typename T, int kSide, bool kKMajor>
struct MmaPanel {
  static constexpr int kDepth = kMmaPanelElements / kSide;
  static constexpr int kRows = kKMajor ? kSide : kDepth;
  static constexpr int kChunks = (kKMajor ? kDepth : kSide) / kChunk;

  // The chunks of each row are permuted so that any eight rows of a column lie
  // in different banks.
  __device__ Stored<T, kChunk>& At(int row, int chunk) {
    return chunks[row][chunk ^ (kChunks < 8 ? row / 2 % 4 : row % 8)];
  }

  // The block starts to copy. What lies past `size` or `depth` is not read, and
  // arrives as zeros.
  __device__ __forceinline__ void Fetch(const Matrix<T>& matrix, int size,
                                        int first_k, int depth) {
    constexpr int kRowsAtOnce = kMmaThreads / kChunks;
    const auto chunk = static_cast<int>(threadIdx.x % kChunks);
    const auto top = static_cast<int>(threadIdx.x / kChunks);
    const int first_row = top + (kKMajor ? 0 : first_k);
    const int col = chunk * kChunk + (kKMajor ? first_k : 0);
    const T* from = matrix.At(first_row, col);
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsAtOnce) {
      const bool valid = first_row + row < (kKMajor ? size : depth) &&
                         col < (kKMajor ? depth : size);
      CopyAsync(&At(top, chunk) + row * kChunks, valid ? from : matrix.data,
                valid);
      from += kRowsAtOnce * matrix.stride;
    }
  }

  // 16 terms from `k` of the 16 rows or columns from `first`, as Mma's left
  // operand or as two of its right ones.
  template <bool kLeft>
  __device__ __forceinline__ void Read(int first, int k, uint32_t (&words)[4]) {
    const int own = first + 8 * (kLeft ? Lane() / 8 % 2 : Lane() / 16);
    const int term = k + 8 * (kLeft ? Lane() / 16 : Lane() / 8 % 2);
    if constexpr (kKMajor) {
      LoadMatrices(words, &At(Lane() % 8, term / kChunk) + own * kChunks);
    } else {
      LoadMatricesTransposed(words,
                             &At(Lane() % 8, own / kChunk) + term * kChunks);
    }
  }

  Stored<T, kChunk> chunks[kRows][kChunks];
};

template <typename T, int kSide, GroupedLayout kLayout>
struct MmaStage {
  static constexpr int kDepth = kMmaPanelElements / kSide;

  __device__ __forceinline__ void Fetch(const GroupedTile<T>& tile, int k) {
    if (k < tile.depth) {
      a.Fetch(tile.a, tile.rows, k, tile.depth);
      b.Fetch(tile.b, tile.cols, k, tile.depth);
    }
    CommitCopies();
  }

  MmaPanel<T, kSide, kLayout != GroupedLayout::kGradient> a;
  MmaPanel<T, kSide, kLayout == GroupedLayout::kForward> b;
};

// A warp's quarter of a tile.
template <typename T, int kSide>
class MmaWarpSums {
 public:
  __device__ explicit MmaWarpSums(const GroupedTile<T>& tile) : tile_(tile) {}

  __device__ bool HasWork() const {
    return Top() < tile_.rows && Left() < tile_.cols;
  }

  template <typename Stage>
  __device__ __forceinline__ void Add(Stage& stage) {
#pragma unroll
    for (int k = 0; k < Stage::kDepth; k += 16) {
      uint32_t left[kStrips][4];
#pragma unroll
      for (int m = 0; m < kStrips; ++m)
        stage.a.template Read<true>(Top() + 16 * m, k, left[m]);
#pragma unroll
      for (int n = 0; n < kStrips; ++n) {
        uint32_t right[4];
        stage.b.template Read<false>(Left() + 16 * n, k, right);
#pragma unroll
        for (int m = 0; m < kStrips; ++m) {
          Mma<T>(strips_[m].tiles[0][2 * n], left[m], right[0], right[1]);
          Mma<T>(strips_[m].tiles[0][2 * n + 1], left[m], right[2], right[3]);
        }
      }
    }
  }

  __device__ __forceinline__ void AddBias() {
#pragma unroll
    for (int c = 0; c < Strip::kOwnCols; c += 2) {
      // Past the edge any will do, and the loads need no branch.
      const int col = min(Left() + Strip::Col(c), tile_.cols - 2);
      const Floats<2> bias = tile_.bias.template Read<2>(0, col);
#pragma unroll
      for (int r = 0; r < kOwnRows; ++r) {
        strips_[r / 2](r % 2, c) += bias[0];
        strips_[r / 2](r % 2, c + 1) += bias[1];
      }
    }
  }

  __device__ __forceinline__ void WriteChunks(const Matrix<T>& out,
                                              float scale) {
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      const int row = Top() + Strip::Row(r);
#pragma unroll
      for (int chunk = 0; chunk < kWarpSide / kChunk; chunk += kQuad) {
        const auto stored =
            CollectChunk<T>(strips_[r / 2], r % 2, chunk, scale);
        const int col = Left() + (chunk + Lane() % kQuad) * kChunk;
        if (tile_.IsInside(row, col))
          Store(reinterpret_cast<Stored<T, kChunk>*>(out.At(row, col)), stored);
      }
    }
  }

  // A strip's loads come before its stores, so that they are in flight
  // together.
  template <typename Out>
  __device__ __forceinline__ void WriteGradient(const Matrix<Out>& out,
                                                bool accumulate) {
    const Matrix<Out> own{out.At(Top() + Strip::Row(0), Left() + Strip::Col(0)),
                          out.stride};
#pragma unroll
    for (int m = 0; m < kStrips; ++m) {
      Stored<Out, kAtOnce> before[2][Strip::kOwnCols / kAtOnce] = {};
      if (accumulate) {
        ForEachInside(m, [&](int r, int c, int row, int col) {
          before[r][c / kAtOnce] = own.template ReadStored<kAtOnce>(row, col);
        });
      }
      ForEachInside(m, [&](int r, int c, int row, int col) {
        Floats<kAtOnce> values = Widen(before[r][c / kAtOnce]);
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) values[i] += strips_[m](r, c + i);
        own.Write(row, col, values);
      });
    }
  }

 private:
  static constexpr int kWarpSide = kSide / 2;
  static constexpr int kStrips = kWarpSide / 16;
  static constexpr int kOwnRows = kWarpSide / 8;
  // Small tiles take the gradients that are not aligned.
  static constexpr int kAtOnce = kSide == kLargeMmaSide ? 2 : 1;
  using Strip = Fragment<16, kWarpSide>;

  static __device__ int Top() { return Warp() / 2 * kWarpSide; }
  static __device__ int Left() { return Warp() % 2 * kWarpSide; }

  // Calls function(r, c, row, col). The last two count from the lane's first
  // sum, so that they are constants, and addresses take few registers.
  template <typename Function>
  __device__ __forceinline__ void ForEachInside(int strip, Function function) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int c = 0; c < Strip::kOwnCols; c += kAtOnce) {
        const int row = 16 * strip + 8 * r;
        const int col = c / 2 * kChunk + c % 2;
        if (tile_.IsInside(Top() + Strip::Row(0) + row,
                           Left() + Strip::Col(0) + col))
          function(r, c, row, col);
      }
    }
  }

  const GroupedTile<T>& tile_;
  Strip strips_[kStrips];
};

template <typename T, int kSide, GroupedLayout kLayout>
__global__ void __launch_bounds__(kMmaThreads, kSide == kLargeMmaSide ? 2 : 3)
    MmaGroupedKernel(const GroupedArgs<T> args) {
  using Stage = MmaStage<T, kSide, kLayout>;
  const GroupedTile<T> tile = args.template OwnTile<kSide>(kLayout);
  if (tile.rows == 0) return;
  auto* stages = reinterpret_cast<Stage*>(SharedMemory());
#pragma unroll
  for (int i = 0; i < kMmaStages - 1; ++i)
    stages[i].Fetch(tile, i * Stage::kDepth);
  MmaWarpSums<T, kSide> sums(tile);
  int slot = 0;
  int free_slot = kMmaStages - 1;
#pragma unroll 1
  for (int k = 0; k < tile.depth; k += Stage::kDepth) {
    WaitCopies<kMmaStages - 2>();
    // This step has landed for all, and all have finished with the last.
    __syncthreads();
    stages[free_slot].Fetch(tile, k + (kMmaStages - 1) * Stage::kDepth);
    if (sums.HasWork()) sums.Add(stages[slot]);
    free_slot = slot;
    slot = slot + 1 == kMmaStages ? 0 : slot + 1;
  }
  if (!sums.HasWork()) return;
  if constexpr (kLayout != GroupedLayout::kGradient) {
    if (tile.bias.present()) sums.AddBias();
    sums.WriteChunks(args.template OutOf<T>(tile), args.scale);
  } else if (args.out_is_fp32) {
    sums.WriteGradient(args.template OutOf<float>(tile), args.accumulate);
  } else {
    sums.WriteGradient(args.template OutOf<T>(tile), args.accumulate);
  }
}

template <GroupedLayout kLayout, typename T>
cudaError_t LaunchMmaGrouped(const GroupedArgs<T>& args, int side,
                             const Queue& queue) {
  return Launch(
      queue,
      side == kLargeMmaSide ? MmaGroupedKernel<T, kLargeMmaSide, kLayout>
                            : MmaGroupedKernel<T, kSmallMmaSide, kLayout>,
      {.blocks = args.Blocks(side),
       .threads = kMmaThreads,
       .shared_bytes = kMmaStages * 2 * kMmaPanelElements * sizeof(T)},
      args);
}

template <typename Function>
cudaError_t WithMmaType(DType dtype, const Function& function) {
  if (dtype == DType::kF16) return function(Instance<__half>());
  return function(Instance<__nv_bfloat16>());
}

// The elements between the last multiple of 16 bytes and its start.
int ElementsPastAlignment(const Tensor& half) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(half.data) % 16 / 2);
}

}  // namespace

bool MmaSupports(const GroupedMatMul& op) {
  return SizeOf(op.a.dtype) == 2 && op.b.first.stride % kChunk == 0 &&
         Vectorizes(kChunk, {op.a, op.b.first, op.out}) &&
         Vectorizes(2, {op.bias});
}

bool MmaSupports(const GroupedWeightGradient& op) {
  return SizeOf(op.a.dtype) == 2 && op.a.stride % kChunk == 0 &&
         op.b.stride % kChunk == 0;
}

int MmaTileSide(const GroupedMatMul& op) {
  const bool has_short_groups = op.a.rows <= op.b.count * kSmallMmaSide / 2;
  return has_short_groups || op.out.cols <= kSmallMmaSide ? kSmallMmaSide
                                                          : kLargeMmaSide;
}

int MmaTileSide(const GroupedWeightGradient& op) {
  const bool is_aligned =
      Vectorizes(kChunk, {op.a, op.b}) && Vectorizes(2, {op.out.first});
  return is_aligned && std::min(op.a.cols, op.b.cols) > kSmallMmaSide
             ? kLargeMmaSide
             : kSmallMmaSide;
}

cudaError_t RunMma(const GroupedMatMul& op, const Queue& queue) {
  return WithEpilogueApart(op, queue, [&] {
    return WithMmaType(op.a.dtype, [&]<typename T>(Instance<T>) {
      const auto args = GroupedArgs<T>::Of(op);
      const int side = MmaTileSide(op);
      return op.transpose_b
                 ? LaunchMmaGrouped<GroupedLayout::kForward>(args, side, queue)
                 : LaunchMmaGrouped<GroupedLayout::kBackward>(args, side,
                                                              queue);
    });
  });
}

// The operands are read in whole aligned chunks. The columns that this adds on
// either side only feed sums that are not stored.
cudaError_t RunMma(const GroupedWeightGradient& op, const Queue& queue) {
  return WithMmaType(op.a.dtype, [&]<typename T>(Instance<T>) {
    auto args = GroupedArgs<T>::Of(op);
    args.first_row = ElementsPastAlignment(op.a);
    args.first_col = ElementsPastAlignment(op.b);
    args.a.data -= args.first_row;
    args.b.data -= args.first_col;
    args.rows += args.first_row;
    args.cols += args.first_col;
    return LaunchMmaGrouped<GroupedLayout::kGradient>(args, MmaTileSide(op),
                                                      queue);
  });
}

}  // namespace lockstep::cuda
