// Reads 9/16 of a byte an element, or 17/32 in MXFP4, and writes it whole.
#include "base/mxfp4.h"
#include "base/nf4.h"
#include "kernels/cuda/experts/groups.h"
#include "kernels/cuda/warps.h"

namespace lockstep::cuda {
namespace {

template <typename T>
struct DequantizeArgs {
  Cells cells;
  const uint8_t* packed;
  const float* scales;
  Matrix<T> out;
  std::array<float, kNf4Values.size()> values;
};

// The smallest integer that holds V 4-bit values.
template <int V>
using PackedWord =
    std::conditional_t<V == 8, uint32_t,
                       std::conditional_t<V == 4, uint16_t, uint8_t>>;

// The code book is in shared memory, where each value has a bank of its own. V
// divides a block, so a vector has one scale.
template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads)
    DequantizeKernel(const __grid_constant__ DequantizeArgs<T> a) {
  const auto [row, col, inside] = a.cells.template Own<V>();
  const int64_t first = row * a.cells.vectors_per_row * V + col;
  const uint32_t word =
      inside
          ? Load(reinterpret_cast<const PackedWord<V>*>(a.packed + first / 2))
          : 0;
  const float scale = inside ? Load(a.scales + first / kNf4Block) : 0;
  auto* book = reinterpret_cast<float*>(SharedMemory());
  if (threadIdx.x < a.values.size()) book[threadIdx.x] = a.values[threadIdx.x];
  __syncthreads();
  if (!inside) return;
  Floats<V> values;
#pragma unroll
  for (int i = 0; i < V; ++i) {
    const int place = V == 1 ? static_cast<int>(first % 2) : i;
    values[i] = book[word >> (4 * (place ^ 1)) & 15] * scale;
  }
  a.out.Write(row, col, values);
}

template <typename T>
struct DequantizeStackArgs {
  bool is_nf4;
  const int32_t* ends;
  Matrix<uint8_t> packed;
  Matrix<float> nf4_scales;  // Only one of these is the format's.
  Matrix<uint8_t> exponents;
  Matrix<T> out;
  int64_t height;
  int64_t spacing;
  int width;
  std::array<float, kNf4Values.size()> values;
};

// A warp for each row of expert blockIdx.y.
template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads)
    DequantizeStackKernel(const __grid_constant__ DequantizeStackArgs<T> a) {
  const int64_t expert = blockIdx.y;
  const int64_t own = ItemOfWarp();
  if (own >= a.height || RowsOfExpert(a.ends, expert).size() == 0) return;
  auto* book = SharedOfWarp<float>(kNf4Values.size());
  if (threadIdx.x < a.values.size()) book[threadIdx.x] = a.values[threadIdx.x];
  __syncwarp();
  const int64_t row = expert * a.height + own;
  // NF4 has a byte's first code in its high half.
  const int swap = a.is_nf4 ? 1 : 0;
  ForVectorsOfLane<V>(a.width, [&](int col) {
    const uint32_t word =
        Load(reinterpret_cast<const PackedWord<V>*>(a.packed.At(row, col / 2)));
    // MXFP4's scale is an FP32 exponent.
    const float scale =
        a.is_nf4
            ? Load(a.nf4_scales.At(row, col / kNf4Block))
            : __uint_as_float(
                  uint32_t{Load(a.exponents.At(row, col / kMxfp4Block))} << 23);
    Floats<V> values;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const int place = V == 1 ? col % 2 : i;
      values[i] = book[word >> (4 * (place ^ swap)) & 15] * scale;
    }
    a.out.Write(expert * a.spacing + own, col, values);
  });
}

}  // namespace

cudaError_t Run(const DequantizeNf4& op, const Queue& queue) {
  const auto launch = [&]<typename T, int V>(Instance<T, V>) {
    const Cells cells{op.out.rows, op.out.cols / V};
    Grid grid = GridOver(cells);
    grid.shared_bytes = sizeof(kNf4Values);
    return Launch(queue, DequantizeKernel<T, V>, grid,
                  {cells, op.packed.As<uint8_t>(), op.scales.As<float>(),
                   Matrix<T>::Of(op.out), kNf4Values});
  };
  return reinterpret_cast<uintptr_t>(op.packed.data) % sizeof(uint32_t) == 0
             ? WithVectors<kMostlyCompute>(op.out.dtype, {op.out}, launch)
             : WithType(op.out.dtype, launch);
}

cudaError_t Run(const DequantizeStack& op, const Queue& queue) {
  const bool is_nf4 = op.format == DequantizeStack::Format::kNf4;
  const Tensor& out = op.out.first;
  const auto launch = [&]<typename T, int V>(Instance<T, V>) {
    Grid grid = GridOfWarps(out.rows, sizeof(kNf4Values));
    grid.blocks_y = op.out.count;
    return Launch(
        queue, DequantizeStackKernel<T, V>, grid,
        {is_nf4, op.ends.As<int32_t>(), Matrix<uint8_t>::Of(op.packed),
         Matrix<float>::Of(op.scales), Matrix<uint8_t>::Of(op.scales),
         Matrix<T>::Of(out), out.rows, op.out.spacing,
         static_cast<int>(out.cols), is_nf4 ? kNf4Values : kMxfp4Values});
  };
  return Vectorizes(sizeof(uint32_t), {op.packed})
             ? WithVectors<kMostlyCompute>(out.dtype, {AllRowsOf(op.out)},
                                           launch)
             : WithType(out.dtype, launch);
}

}  // namespace lockstep::cuda
