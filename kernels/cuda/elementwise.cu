#include "kernels/cuda/experts/groups.h"
#include "kernels/cuda/launch.h"

namespace lockstep::cuda {
namespace {

template <typename From, typename To>
struct ConvertArgs {
  Cells cells;
  Matrix<From> in;
  Matrix<To> out;
  Matrix<To> addend;
  float scale;
  const void* factor;
  DType factor_dtype;
};

// Tested here, since an instance for each type would triple the kernels.
__device__ __forceinline__ float LoadFactor(const void* factor, DType dtype) {
  if (dtype == DType::kF32) return Load(static_cast<const float*>(factor));
  const uint16_t bits = Load(static_cast<const uint16_t*>(factor));
  return dtype == DType::kF16 ? Widen(Stored<__half, 1>{{bits}})[0]
                              : Widen(Stored<__nv_bfloat16, 1>{{bits}})[0];
}

template <typename From, typename To, int V>
__global__ void __launch_bounds__(kBlockThreads)
    ConvertKernel(const ConvertArgs<From, To> a) {
  const auto [row, col, inside] = a.cells.template Own<V>();
  if (!inside) return;
  Floats<V> values = a.in.template Read<V>(row, col);
  float scale = a.scale;
  if (a.factor != nullptr) scale *= LoadFactor(a.factor, a.factor_dtype);
#pragma unroll
  for (int i = 0; i < V; ++i) values[i] *= scale;
  a.out.Write(row, col,
              a.addend.present() ? values + a.addend.template Read<V>(row, col)
                                 : values);
}

template <typename T>
struct GatherArgs {
  Cells cells;
  Matrix<T> in;
  const int32_t* indexes;
  Matrix<T> out;
};

template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads)
    GatherRowsKernel(const GatherArgs<T> a) {
  const auto [row, col, inside] = a.cells.template Own<V>();
  if (!inside) return;
  const int32_t index = Load(a.indexes + row);
  a.out.Write(row, col,
              index < 0 ? Floats<V>{} : a.in.template Read<V>(index, col));
}

template <typename T, typename Out = float>
struct AddRowsArgs {
  Matrix<T> in;
  Matrix<Out> out;
  int64_t rows;
  int64_t cols;
  const int32_t* ends = nullptr;  // Of the experts' groups, if there are any.
};

// out += in, for one long row: a rank's share of a bucket.
template <typename T, typename Out, int V>
__global__ void __launch_bounds__(kBlockThreads)
    AddRowKernel(const AddRowsArgs<T, Out> a) {
  const int64_t col = (int64_t{blockIdx.x} * kBlockThreads + threadIdx.x) * V;
  if (col >= a.cols) return;
  a.out.Write(0, col,
              a.out.template Read<V>(0, col) + a.in.template Read<V>(0, col));
}

template <typename T, typename Out, int V>
cudaError_t AddRow(const AddRows& op, const Queue& queue) {
  return Launch(queue, AddRowKernel<T, Out, V>,
                GridOver({op.in.rows, op.in.cols / V}),
                {Matrix<T>::Of(op.in), Matrix<Out>::Of(op.out), 1, op.in.cols});
}

constexpr int kRowWarps = kBlockThreads / kWarpSize;

// A block sums 32·V columns over one of gridDim.y slices of the rows, and adds
// that to `out` if it is the only slice, or else stores it as the slice's row.
// With groups, each is a slice, and is added to its own row of `out`.
template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads)
    SumRowsKernel(const AddRowsArgs<T> a) {
  const int64_t first_col = int64_t{blockIdx.x} * kWarpSize * V;
  const int64_t col = first_col + threadIdx.x * V;
  const bool grouped = a.ends != nullptr;
  const Range rows = grouped ? RowsOfExpert(a.ends, blockIdx.y)
                             : Range{int64_t{blockIdx.y} * kRowWarps, a.rows};
  const int64_t step = (grouped ? 1 : gridDim.y) * kRowWarps;
  Floats<V> sum{};
  if (col < a.cols) {
#pragma unroll 4
    for (int64_t row = rows.begin + threadIdx.y; row < rows.end; row += step)
      sum = sum + a.in.template Read<V>(row, col);
  }
  auto* sums = reinterpret_cast<Floats<V>*>(SharedMemory());
  const unsigned thread = threadIdx.y * kWarpSize + threadIdx.x;
  sums[thread] = sum;
  __syncthreads();
  if (thread >= kWarpSize * V || first_col + thread >= a.cols) return;
  Floats<1> total = grouped || gridDim.y == 1
                        ? a.out.template Read<1>(blockIdx.y, first_col + thread)
                        : Floats<1>{};
  for (int warp = 0; warp < kRowWarps; ++warp)
    total[0] += sums[warp * kWarpSize + thread / V][thread % V];
  a.out.Write(blockIdx.y, first_col + thread, total);
}

// `out` has a row for each slice.
template <typename T, int V>
cudaError_t SumSlices(const Tensor& in, const Tensor& out, const Tensor& ends,
                      const Queue& queue) {
  return Launch(queue, SumRowsKernel<T, V>,
                {.blocks = CeilDiv(in.cols, kWarpSize * V),
                 .blocks_y = out.rows,
                 .threads = kWarpSize,
                 .threads_y = kRowWarps,
                 .shared_bytes = kBlockThreads * sizeof(Floats<V>)},
                {Matrix<T>::Of(in), Matrix<float>::Of(out), in.rows, in.cols,
                 ends.As<int32_t>()});
}

template <typename T, int V>
cudaError_t SumRows(const AddRows& op, const Queue& queue) {
  // Enough blocks to fill any GPU, each with rows for all its loads at once.
  constexpr int64_t kBlocks = 1024;
  constexpr int64_t kLeastRows = 8 * kRowWarps;
  const int64_t blocks = CeilDiv(op.in.cols, kWarpSize * V);
  const int64_t slices =
      std::max<int64_t>(1, std::min(kBlocks / blocks, op.in.rows / kLeastRows));
  const Tensor out = slices == 1 ? op.out
                                 : Tensor::Dense(queue.scratch, DType::kF32,
                                                 slices, op.in.cols);
  const cudaError_t error = SumSlices<T, V>(op.in, out, {}, queue);
  if (error != cudaSuccess || slices == 1) return error;
  Queue rest = queue;
  rest.scratch += RoundUp(out.bytes(), 256);
  return Run(AddRows{out, op.out}, rest);
}

}  // namespace

cudaError_t Run(const Zero& op, const Queue& queue) {
  const Tensor& out = op.out;
  if (out.size() == 0) return cudaSuccess;
  if (out.rows == 1 || out.stride == out.cols)
    return cudaMemsetAsync(out.data, 0, out.bytes(), queue.stream);
  const int64_t size = SizeOf(out.dtype);
  return cudaMemset2DAsync(out.data, out.stride * size, 0, out.cols * size,
                           out.rows, queue.stream);
}

cudaError_t Run(const Convert& op, const Queue& queue) {
  return WithType(op.in.dtype, [&]<typename From>(Instance<From>) {
    return WithVectors<kMostlyFp32>(
        op.out.dtype, {op.in, op.out, op.addend},
        [&]<typename To, int V>(Instance<To, V>) {
          const Cells cells{op.out.rows, op.out.cols / V};
          return Launch(queue, ConvertKernel<From, To, V>, GridOver(cells),
                        {cells, Matrix<From>::Of(op.in), Matrix<To>::Of(op.out),
                         Matrix<To>::Of(op.addend), op.scale, op.factor.data,
                         op.factor.dtype});
        });
  });
}

cudaError_t Run(const GatherRows& op, const Queue& queue) {
  return WithVectors<kMostlyCompute>(
      op.in.dtype, {op.in, op.out}, [&]<typename T, int V>(Instance<T, V>) {
        const Cells cells{op.out.rows, op.out.cols / V};
        return Launch(queue, GatherRowsKernel<T, V>, GridOver(cells),
                      {cells, Matrix<T>::Of(op.in), op.indexes.As<int32_t>(),
                       Matrix<T>::Of(op.out)});
      });
}

cudaError_t Run(const AddRows& op, const Queue& queue) {
  if (op.in.rows > 1) {
    return WithVectors<kMostlyCompute>(op.in.dtype, {op.in},
                                       [&]<typename T, int V>(Instance<T, V>) {
                                         return SumRows<T, V>(op, queue);
                                       });
  }
  if (op.out.dtype != DType::kF32) {
    return WithVectors<kMostlyCompute>(op.in.dtype, {op.in, op.out},
                                       [&]<typename T, int V>(Instance<T, V>) {
                                         return AddRow<T, T, V>(op, queue);
                                       });
  }
  return WithVectors<kMostlyFp32>(op.in.dtype, {op.in, op.out},
                                  [&]<typename T, int V>(Instance<T, V>) {
                                    return AddRow<T, float, V>(op, queue);
                                  });
}

cudaError_t Run(const GroupedAddRows& op, const Queue& queue) {
  return WithVectors<kMostlyCompute>(
      op.in.dtype, {op.in}, [&]<typename T, int V>(Instance<T, V>) {
        return SumSlices<T, V>(op.in, op.out, op.ends, queue);
      });
}

}  // namespace lockstep::cuda
