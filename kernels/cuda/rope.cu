#include "kernels/cuda/launch.h"

namespace lockstep::cuda {
namespace {

template <typename T>
struct RopeArgs {
  Cells cells;  // Over the first halves of the heads.
  Matrix<T> x;
  const int32_t* positions;
  Matrix<float> table;
  int half;
  int head_size;
  float direction;
};

// A thread turns V pairs in place. A token's row of the table serves all its
// heads from the cache.
template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads)
    RopeKernel(const RopeArgs<T> a) {
  const auto [row, pair, inside] = a.cells.template Own<V>();
  if (!inside) return;
  const int within = static_cast<int>(pair) % a.half;
  const int col = static_cast<int>(pair) / a.half * a.head_size + within;
  const Floats<V> low = a.x.template Read<V>(row, col);
  const Floats<V> high = a.x.template Read<V>(row, col + a.half);
  const int32_t position = Load(a.positions + row);
  const Floats<V> cos = a.table.template Read<V>(position, within);
  const Floats<V> sin = a.table.template Read<V>(position, a.half + within);
  Floats<V> new_low;
  Floats<V> new_high;
#pragma unroll
  for (int i = 0; i < V; ++i) {
    new_low[i] = low[i] * cos[i] - high[i] * (sin[i] * a.direction);
    new_high[i] = high[i] * cos[i] + low[i] * (sin[i] * a.direction);
  }
  a.x.Write(row, col, new_low);
  a.x.Write(row, col + a.half, new_high);
}

}  // namespace

cudaError_t Run(const Rope& op, const Queue& queue) {
  const int64_t half = op.table.cols / 2;
  return WithVectors<kMostlyCompute>(
      op.x.dtype,
      {op.x, op.x.Cols({0, op.head_size()}), op.table.Cols({0, half})},
      [&]<typename T, int V>(Instance<T, V>) {
        const Cells cells{op.x.rows, op.x.cols / op.head_size() * half / V};
        return Launch(
            queue, RopeKernel<T, V>, GridOver(cells),
            {cells, Matrix<T>::Of(op.x), op.positions.As<int32_t>(),
             Matrix<float>::Of(op.table), static_cast<int>(half),
             static_cast<int>(op.head_size()), op.inverse ? -1.0F : 1.0F});
      });
}

}  // namespace lockstep::cuda
