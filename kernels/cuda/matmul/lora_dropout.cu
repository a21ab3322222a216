// LoRA's dropout without Tensor Cores, for any type, rank and alignment.
#include "kernels/cuda/matmul/dropout_args.h"
#include "kernels/cuda/reduce.h"
#include "kernels/cuda/warps.h"

namespace lockstep::cuda {
namespace {

template <typename T>
__device__ __forceinline__ float ElementAt(const Matrix<T>& matrix, int row,
                                           int col) {
  return matrix.template Read<1>(row, col)[0];
}

// A warp for each element of u.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    PlainLoraProjectionKernel(const DropoutArgs<T> args) {
  const int ranks = args.modules * args.rank;
  const auto slot = static_cast<int>(ItemOfWarp() / ranks);
  const auto out_col = static_cast<int>(ItemOfWarp() % ranks);
  if (slot >= args.slots) return;
  const int module = out_col / args.rank;
  const Matrix<T> a = args.AOf(module);
  const int end = args.End();
  for (int row = args.Begin() + slot; row < end; row += args.slots) {
    const DropoutMask mask = args.MaskOf(args.KeyOfRow(row), module);
    float sum = 0;
    ForVectorsOfLane<1>(args.cols, [&](int col) {
      if (mask.Keeps(col))
        sum += ElementAt(args.x, row, col) *
               ElementAt(a, out_col % args.rank, col);
    });
    sum = ReduceLanes(sum, kWarpSize, Plus());
    if (threadIdx.x == 0)
      args.u.Write(row, out_col, Floats<1>{{sum * args.scale}});
  }
}

// A thread for each element of d_a.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    PlainLoraWeightGradientKernel(const DropoutArgs<T> args) {
  const Cells::Cell cell = Cells{args.modules * args.rank, args.cols}.Own<1>();
  if (!cell.inside) return;
  const auto j = static_cast<int>(cell.row);
  const auto col = static_cast<int>(cell.col);
  const int module = j / args.rank;
  const int end = args.End();
  float sum = 0;
  for (int row = args.Begin(); row < end; ++row) {
    if (args.MaskOf(args.KeyOfRow(row), module).Keeps(col))
      sum += ElementAt(args.u, row, j) * ElementAt(args.x, row, col);
  }
  args.WriteGradient(module, j % args.rank, col, sum);
}

// A thread for each element of d_x.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    PlainLoraInputGradientKernel(const DropoutArgs<T> args) {
  const Cells::Cell cell = Cells{args.slots, args.cols}.Own<1>();
  if (!cell.inside) return;
  const auto col = static_cast<int>(cell.col);
  const int end = args.End();
  for (int row = args.Begin() + static_cast<int>(cell.row); row < end;
       row += args.slots) {
    const uint32_t key = args.KeyOfRow(row);
    float sum = 0;
    for (int module = 0; module < args.modules; ++module) {
      if (!args.MaskOf(key, module).Keeps(col)) continue;
      const Matrix<T> a = args.AOf(module);
      for (int j = 0; j < args.rank; ++j)
        sum += ElementAt(args.u, row, module * args.rank + j) *
               ElementAt(a, j, col);
    }
    args.x.Write(row, col, Floats<1>{{ElementAt(args.x, row, col) + sum}});
  }
}

}  // namespace

cudaError_t Run(const LoraProjection& op, const Queue& queue) {
  if (const cudaError_t error = ZeroSpareColumns(op, queue)) return error;
  return WithType(op.x.dtype, [&]<typename T>(Instance<T>) {
    auto args = DropoutArgs<T>::Of(op);
    args.MakeSlotsOf(/*height=*/1);
    Grid grid = GridOfWarps(args.slots * op.masks.ranks());
    grid.blocks_y = args.experts;
    return Launch(queue, PlainLoraProjectionKernel<T>, grid, args);
  });
}

cudaError_t Run(const LoraWeightGradient& op, const Queue& queue) {
  return WithType(op.x.dtype, [&]<typename T>(Instance<T>) {
    Grid grid = GridOver({op.masks.ranks(), op.x.cols});
    grid.blocks_y = op.d_a.count;
    return Launch(queue, PlainLoraWeightGradientKernel<T>, grid,
                  DropoutArgs<T>::Of(op));
  });
}

cudaError_t Run(const LoraInputGradient& op, const Queue& queue) {
  return WithType(op.d_x.dtype, [&]<typename T>(Instance<T>) {
    auto args = DropoutArgs<T>::Of(op);
    args.MakeSlotsOf(/*height=*/1);
    Grid grid = GridOver({args.slots, args.cols});
    grid.blocks_y = args.experts;
    return Launch(queue, PlainLoraInputGradientKernel<T>, grid, args);
  });
}

}  // namespace lockstep::cuda
