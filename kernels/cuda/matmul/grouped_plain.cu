// The grouped matmuls without Tensor Cores, for any type and alignment. A block
// has 32 x 32 sums and a thread 4 x 4, each added up in the order of its terms.
#include "kernels/cuda/matmul/grouped_tiles.h"

namespace lockstep::cuda {
namespace {

constexpr int kPlainGroupedSide = 32;
constexpr int kPlainGroupedOwn = 4;
constexpr int kPlainGroupedAcross = kPlainGroupedSide / kPlainGroupedOwn;
constexpr int kPlainGroupedThreads = kPlainGroupedAcross * kPlainGroupedAcross;

// 32 terms of an operand, for each of the tile's rows or columns.
struct PlainGroupedPanel {
  // What lies past `size` or `depth` is not read, and counts as 0.
  template <typename T>
  __device__ __forceinline__ void Fetch(const Matrix<T>& from, bool k_major,
                                        int size, int first_k, int depth) {
#pragma unroll 4
    for (auto i = static_cast<int>(threadIdx.x);
         i < kPlainGroupedSide * kPlainGroupedSide; i += kPlainGroupedThreads) {
      const int own = k_major ? i / kPlainGroupedSide : i % kPlainGroupedSide;
      const int step = k_major ? i % kPlainGroupedSide : i / kPlainGroupedSide;
      const int k = first_k + step;
      at[step][own] =
          own < size && k < depth
              ? from.template Read<1>(k_major ? own : k, k_major ? k : own)[0]
              : 0;
    }
  }

  // The spare column spreads a column over the banks.
  float at[kPlainGroupedSide][kPlainGroupedSide + 1];
};

template <typename Out>
__device__ __forceinline__ void WriteGroupedSum(const Matrix<Out>& out, int row,
                                                int col, float sum,
                                                bool accumulate) {
  if (accumulate) sum += out.template Read<1>(row, col)[0];
  out.Write(row, col, Floats<1>{{sum}});
}

template <typename T>
__global__ void __launch_bounds__(kPlainGroupedThreads, 8)
    PlainGroupedKernel(const GroupedArgs<T> args) {
  const GroupedTile<T> tile =
      args.template OwnTile<kPlainGroupedSide>(args.layout);
  if (tile.rows == 0) return;
  auto* panels = reinterpret_cast<PlainGroupedPanel*>(SharedMemory());
  const auto top = static_cast<int>(threadIdx.x / kPlainGroupedAcross);
  const auto left = static_cast<int>(threadIdx.x % kPlainGroupedAcross);
  float sums[kPlainGroupedOwn][kPlainGroupedOwn] = {};
#pragma unroll 1
  for (int first_k = 0; first_k < tile.depth; first_k += kPlainGroupedSide) {
    __syncthreads();
    panels[0].Fetch(tile.a, args.layout != GroupedLayout::kGradient, tile.rows,
                    first_k, tile.depth);
    panels[1].Fetch(tile.b, args.layout == GroupedLayout::kForward, tile.cols,
                    first_k, tile.depth);
    __syncthreads();
    const int terms = min(kPlainGroupedSide, tile.depth - first_k);
#pragma unroll 2
    for (int k = 0; k < terms; ++k) {
#pragma unroll
      for (int r = 0; r < kPlainGroupedOwn; ++r) {
#pragma unroll
        for (int c = 0; c < kPlainGroupedOwn; ++c)
          sums[r][c] += panels[0].at[k][top + r * kPlainGroupedAcross] *
                        panels[1].at[k][left + c * kPlainGroupedAcross];
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kPlainGroupedOwn * kPlainGroupedOwn; ++i) {
    const int r = i / kPlainGroupedOwn;
    const int c = i % kPlainGroupedOwn;
    const int row = top + r * kPlainGroupedAcross;
    const int col = left + c * kPlainGroupedAcross;
    if (!tile.IsInside(row, col)) continue;
    const float sum =
        sums[r][c] * args.scale + tile.bias.template ReadOrZero<1>(0, col)[0];
    if (args.out_is_fp32) {
      WriteGroupedSum(args.template OutOf<float>(tile), row, col, sum,
                      args.accumulate);
    } else {
      WriteGroupedSum(args.template OutOf<T>(tile), row, col, sum,
                      args.accumulate);
    }
  }
}

template <typename Grouped>
cudaError_t LaunchPlainGrouped(const Grouped& op, const Queue& queue) {
  return WithType(op.a.dtype, [&]<typename T>(Instance<T>) {
    const auto args = GroupedArgs<T>::Of(op);
    return Launch(queue, PlainGroupedKernel<T>,
                  {.blocks = args.Blocks(kPlainGroupedSide),
                   .threads = kPlainGroupedThreads,
                   .shared_bytes = 2 * sizeof(PlainGroupedPanel)},
                  args);
  });
}

}  // namespace

cudaError_t Run(const GroupedMatMul& op, const Queue& queue) {
  return WithEpilogueApart(op, queue,
                           [&] { return LaunchPlainGrouped(op, queue); });
}

cudaError_t Run(const GroupedWeightGradient& op, const Queue& queue) {
  return LaunchPlainGrouped(op, queue);
}

}  // namespace lockstep::cuda
