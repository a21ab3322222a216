// Reads 9/16 of a byte an element, and writes it whole.
#include "base/nf4.h"
#include "kernels/cuda/launch.h"

namespace lockstep::cuda {
namespace {

template <typename T>
struct DequantizeArgs {
  Cells cells;
  const uint8_t* codes;
  const float* scales;
  Matrix<T> out;
  std::array<float, kNf4Values.size()> values;
};

// The smallest integer that holds V codes.
template <int V>
using CodeWord =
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
      inside ? Load(reinterpret_cast<const CodeWord<V>*>(a.codes + first / 2))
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

}  // namespace

cudaError_t Run(const DequantizeNf4& op, const Queue& queue) {
  const auto launch = [&]<typename T, int V>(Instance<T, V>) {
    const Cells cells{op.out.rows, op.out.cols / V};
    Grid grid = GridOver(cells);
    grid.shared_bytes = sizeof(kNf4Values);
    return Launch(queue, DequantizeKernel<T, V>, grid,
                  {cells, op.codes.As<uint8_t>(), op.scales.As<float>(),
                   Matrix<T>::Of(op.out), kNf4Values});
  };
  return reinterpret_cast<uintptr_t>(op.codes.data) % sizeof(uint32_t) == 0
             ? WithVectors<kMostlyCompute>(op.out.dtype, {op.out}, launch)
             : WithType(op.out.dtype, launch);
}

}  // namespace lockstep::cuda
