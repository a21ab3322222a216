// Each kernel is one pass over x or d_x, and is bound by that. A lane loads 16
// bytes of a row, masks them in its registers, and hands them to mma.sync as
// they are. That permutes a tile's terms or columns, so the other operand and
// the result are addressed to match. The blocks of a layer's modules are
// neighbours, and share x through the L2 cache.
//
// Of a warp's lanes, the four of a quad have one `g`, and each its own `q`.
#include "kernels/cuda/matmul/dropout_args.h"
#include "kernels/cuda/matmul/dropout_mma.h"
#include "kernels/cuda/tensor_cores/fragment.h"

namespace lockstep::cuda {
namespace {

constexpr int kDropoutWarps = kBlockThreads / kWarpSize;
// A tile has so many rows of x, or ranks: two of mma.sync's 16.
constexpr int kDropoutSide = 32;
// The columns that a quad loads at once, and that the eight quads do.
constexpr int kQuadCols = kQuad * kChunk;
constexpr int kWarpCols = 8 * kChunk;

template <int V, typename T>
__device__ __forceinline__ Stored<T, V> LoadOrZeros(const Matrix<T>& matrix,
                                                    int row, int col,
                                                    bool inside) {
  return inside ? matrix.template ReadStored<V>(row, col) : Stored<T, V>{};
}

template <typename T>
__device__ __forceinline__ void DropFromChunk(Stored<T, kChunk>& chunk,
                                              DropoutMask mask, int col) {
#pragma unroll
  for (int i = 0; i < kChunk / 2; ++i)
    chunk.words[i] &= mask.KeptHalves(col / 2 + i);
}

// The low halves of two words, or their high ones.
__device__ __forceinline__ uint32_t PairHalves(uint32_t first, uint32_t second,
                                               bool high) {
  return high ? first >> 16 | (second & 0xFFFF0000)
              : (first & 0xFFFF) | second << 16;
}

template <int kCols>
constexpr int64_t kWarpSumsBytes = int64_t{sizeof(float)} *
                                   kDropoutSide* kCols*(kDropoutWarps / 2);

// Leaves the block's total with warp 0, by a fixed tree.
template <int kCols>
__device__ __forceinline__ void SumOverWarps(
    Fragment<kDropoutSide, kCols>& sums) {
  constexpr int kOwnCols = Fragment<kDropoutSide, kCols>::kOwnCols;
#pragma unroll 1
  for (int half = kDropoutWarps / 2; half > 0; half /= 2) {
    float* own = reinterpret_cast<float*>(SharedMemory()) +
                 Warp() % half * kDropoutSide * kCols + Lane();
    if (Warp() / half == 1) {
      sums.ForEach([&](int r, int c, float& sum) {
        own[(r * kOwnCols + c) * kWarpSize] = sum;
      });
    }
    __syncthreads();
    if (Warp() < half) {
      sums.ForEach([&](int r, int c, float& sum) {
        sum += own[(r * kOwnCols + c) * kWarpSize];
      });
    }
    __syncthreads();
  }
}

// Up to 32 ranks of one module. A grid's x counts these first.
struct RankTile {
  template <typename T>
  static constexpr int CountOf(const DropoutArgs<T>& args) {
    return args.modules * ((args.rank + kDropoutSide - 1) / kDropoutSide);
  }
  template <typename T>
  static __device__ __forceinline__ RankTile Own(const DropoutArgs<T>& args) {
    const auto index = static_cast<int>(blockIdx.x % CountOf(args));
    const int first = index / args.modules * kDropoutSide;
    return {index % args.modules, first, args.rank - first,
            static_cast<int>(blockIdx.x / CountOf(args))};
  }

  int module;
  int first;
  int size;  // It may reach past the tile.
  int part;  // Of x, which the rest of the grid's x counts.
};

// A block has 32 rows, and its warps share out the columns.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    MmaLoraProjectionKernel(const DropoutArgs<T> args) {
  const RankTile tile = RankTile::Own(args);
  const Matrix<T> a = args.AOf(tile.module);
  const int g = Lane() / kQuad;
  const int end = args.End();
  for (int top = args.Begin() + tile.part * kDropoutSide; top < end;
       top += args.slots * kDropoutSide) {
    DropoutMask masks[4];
#pragma unroll
    for (int r = 0; r < 4; ++r)
      masks[r] = args.MaskOf(args.KeyOfRow(min(top + 8 * r + g, end - 1)),
                             tile.module);
    Fragment<kDropoutSide, kDropoutSide> sums;
#pragma unroll 1
    for (int left = Warp() * kQuadCols; left < args.cols;
         left += kDropoutWarps * kQuadCols) {
      const int col = left + Lane() % kQuad * kChunk;
      Stored<T, kChunk> x[4];
      Stored<T, kChunk> weights[4];
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const int i = 8 * r + g;
        x[r] = LoadOrZeros<kChunk>(args.x, top + i, col,
                                   top + i < end && col < args.cols);
        weights[r] = LoadOrZeros<kChunk>(a, tile.first + i, col,
                                         i < tile.size && col < args.cols);
      }
#pragma unroll
      for (int r = 0; r < 4; ++r) DropFromChunk(x[r], masks[r], col);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int m = i % 2;
        const int k = i / 2 * 2;
        const uint32_t rows[4] = {x[2 * m].words[k], x[2 * m + 1].words[k],
                                  x[2 * m].words[k + 1],
                                  x[2 * m + 1].words[k + 1]};
#pragma unroll
        for (int n = 0; n < 4; ++n)
          Mma<T>(sums.tiles[m][n], rows, weights[n].words[k],
                 weights[n].words[k + 1]);
      }
    }
    SumOverWarps(sums);
    sums.ForEach([&](int r, int c, float& sum) {
      const int row = top + sums.Row(r);
      if (Warp() == 0 && row < end && sums.Col(c) < tile.size)
        args.u.Write(row, tile.module * args.rank + tile.first + sums.Col(c),
                     Floats<1>{{sum * args.scale}});
    });
  }
}

// A block has 64 columns, and its warps share out the rows, 16 at a time. A
// lane has rows 4q to 4q + 3 of those: of x the columns from 8g, and of d_u the
// ranks from 4g.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads, 1)
    MmaLoraWeightGradientKernel(const DropoutArgs<T> args) {
  const RankTile tile = RankTile::Own(args);
  const int g = Lane() / kQuad;
  const int q = Lane() % kQuad;
  const int left = tile.part * kWarpCols;
  const int col = left + g * kChunk;
  const int u_col = tile.module * args.rank + tile.first + 4 * g;
  const int end = args.End();
  Fragment<kDropoutSide, kWarpCols> sums;
#pragma unroll 1
  for (int top = args.Begin() + 16 * Warp(); top < end;
       top += 16 * kDropoutWarps) {
    Stored<T, kChunk> x[4];
    Stored<T, 4> d_u[4];
    uint32_t keys[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = top + 4 * q + i;
      x[i] =
          LoadOrZeros<kChunk>(args.x, row, col, row < end && col < args.cols);
      d_u[i] =
          LoadOrZeros<4>(args.u, row, u_col, row < end && 4 * g < tile.size);
      keys[i] = args.KeyOfRow(min(row, end - 1));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      DropFromChunk(x[i], args.MaskOf(keys[i], tile.module), col);
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      uint32_t ranks[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        ranks[i] = PairHalves(d_u[i / 2 * 2].words[m],
                              d_u[i / 2 * 2 + 1].words[m], i % 2 == 1);
#pragma unroll
      for (int n = 0; n < kChunk; ++n) {
        const int w = n / 2;
        Mma<T>(sums.tiles[m][n], ranks,
               PairHalves(x[0].words[w], x[1].words[w], n % 2 == 1),
               PairHalves(x[2].words[w], x[3].words[w], n % 2 == 1));
      }
    }
  }
  SumOverWarps(sums);
  if (Warp() > 0) return;
  sums.ForEach([&](int r, int c, float& sum) {
    const int own_col = left + (2 * q + c % 2) * kChunk + c / 2;
    if (4 * g < tile.size && own_col < args.cols)
      args.WriteGradient(tile.module, tile.first + 4 * g + r, own_col, sum);
  });
}

// d_u·A of one module, for 32 rows and columns. A lane has ranks 4q to 4q + 3
// of each 16, and ends with the columns from 8q.
template <typename T>
__device__ __forceinline__ Fragment<kDropoutSide, kQuadCols> ModuleProduct(
    const DropoutArgs<T>& args, int module, int top, int end, int left) {
  const Matrix<T> a = args.AOf(module);
  const int g = Lane() / kQuad;
  const int a_col = left + g / 2 * kChunk;
  Fragment<kDropoutSide, kQuadCols> product;
#pragma unroll 1
  for (int first = 0; first < args.rank; first += 16) {
    const int j = first + Lane() % kQuad * 4;
    Stored<T, 4> d_u[4];
    Stored<T, kChunk> weights[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = top + 8 * i + g;
      d_u[i] = LoadOrZeros<4>(args.u, row, module * args.rank + j,
                              row < end && j < args.rank);
      weights[i] = LoadOrZeros<kChunk>(a, j + i, a_col,
                                       j < args.rank && a_col < args.cols);
    }
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      const uint32_t rows[4] = {d_u[2 * m].words[0], d_u[2 * m + 1].words[0],
                                d_u[2 * m].words[1], d_u[2 * m + 1].words[1]};
#pragma unroll
      for (int n = 0; n < 4; ++n)
        Mma<T>(
            product.tiles[m][n], rows,
            PairHalves(weights[0].words[n], weights[1].words[n], g % 2 == 1),
            PairHalves(weights[2].words[n], weights[3].words[n], g % 2 == 1));
    }
  }
  return product;
}

// A warp has 32 rows and 32 columns, for all modules.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    MmaLoraInputGradientKernel(const DropoutArgs<T> args) {
  const int g = Lane() / kQuad;
  const auto slot = static_cast<int>(blockIdx.x % args.slots);
  const int left =
      (static_cast<int>(blockIdx.x / args.slots) * kDropoutWarps + Warp()) *
      kQuadCols;
  if (left >= args.cols) return;
  const int col = left + Lane() % kQuad * kChunk;
  const int end = args.End();
  for (int top = args.Begin() + slot * kDropoutSide; top < end;
       top += args.slots * kDropoutSide) {
    Floats<kChunk> sums[4];
    uint32_t keys[4];
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const int row = top + 8 * r + g;
      sums[r] = Widen(
          LoadOrZeros<kChunk>(args.x, row, col, row < end && col < args.cols));
      keys[r] = args.KeyOfRow(min(row, end - 1));
    }
#pragma unroll 1
    for (int module = 0; module < args.modules; ++module) {
      ModuleProduct(args, module, top, end, left)
          .ForEach([&](int r, int c, float& term) {
            const uint32_t kept =
                args.MaskOf(keys[r], module).KeptHalves(col / 2 + c / 2);
            if ((kept >> c % 2 * 16 & 1) != 0) sums[r][c] += term;
          });
    }
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const int row = top + 8 * r + g;
      if (row < end && col < args.cols) args.x.Write(row, col, sums[r]);
    }
  }
}

bool SuitsTensorCores(const DropoutMasks& masks, const Tensor& x,
                      const Tensor& a, const Tensor& d_u) {
  return SizeOf(x.dtype) == 2 && masks.rank % 4 == 0 &&
         Vectorizes(kChunk, {x, a}) && Vectorizes(4, {d_u});
}

template <typename Typed, typename Function>
cudaError_t WithDropoutArgs(const Typed& op, DType dtype,
                            const Function& function) {
  const auto with_slots = [&](auto args) {
    args.MakeSlotsOf(kDropoutSide);
    return function(args);
  };
  return dtype == DType::kF16 ? with_slots(DropoutArgs<__half>::Of(op))
                              : with_slots(DropoutArgs<__nv_bfloat16>::Of(op));
}

}  // namespace

cudaError_t RunOnTensorCores(const LoraProjection& op, const Queue& queue) {
  if (!SuitsTensorCores(op.masks, op.x, op.a.first, {})) return Run(op, queue);
  if (const cudaError_t error = ZeroSpareColumns(op, queue)) return error;
  return WithDropoutArgs(op, op.x.dtype, [&]<typename T>(DropoutArgs<T> args) {
    return Launch(queue, MmaLoraProjectionKernel<T>,
                  {.blocks = int64_t{args.slots} * RankTile::CountOf(args),
                   .blocks_y = args.experts,
                   .shared_bytes = kWarpSumsBytes<kDropoutSide>},
                  args);
  });
}

cudaError_t RunOnTensorCores(const LoraWeightGradient& op, const Queue& queue) {
  if (!SuitsTensorCores(op.masks, op.x, {}, op.d_u)) return Run(op, queue);
  return WithDropoutArgs(op, op.x.dtype, [&]<typename T>(DropoutArgs<T> args) {
    return Launch(
        queue, MmaLoraWeightGradientKernel<T>,
        {.blocks = CeilDiv(args.cols, kWarpCols) * RankTile::CountOf(args),
         .blocks_y = args.experts,
         .shared_bytes = kWarpSumsBytes<kWarpCols>},
        args);
  });
}

cudaError_t RunOnTensorCores(const LoraInputGradient& op, const Queue& queue) {
  if (!SuitsTensorCores(op.masks, op.d_x, op.a.first, op.d_u))
    return Run(op, queue);
  return WithDropoutArgs(
      op, op.d_x.dtype, [&]<typename T>(DropoutArgs<T> args) {
        return Launch(queue, MmaLoraInputGradientKernel<T>,
                      {.blocks = CeilDiv(args.cols, kDropoutWarps * kQuadCols) *
                                 args.slots,
                       .blocks_y = args.experts},
                      args);
      });
}

}  // namespace lockstep::cuda
