// Each token gathers its own rows, so no sum needs an atomic.
#include "kernels/cuda/reduce.h"
#include "kernels/cuda/warps.h"

namespace lockstep::cuda {
namespace {

template <typename T>
struct CombineArgs {
  Cells cells;
  int picks_each;
  Matrix<T> in;
  Matrix<int32_t> rows;
  Matrix<float> weights;
  Matrix<T> addend, out;
};

// A thread for each vector of the result.
template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads)
    CombineExpertsKernel(const CombineArgs<T> a) {
  const auto [token, col, inside] = a.cells.template Own<V>();
  if (!inside) return;
  Floats<V> sum{};
#pragma unroll 4
  for (int j = 0; j < a.picks_each; ++j) {
    const Floats<V> values =
        a.in.template Read<V>(Load(a.rows.At(token, j)), col);
    const float weight = a.weights.present() ? Load(a.weights.At(token, j)) : 1;
#pragma unroll
    for (int i = 0; i < V; ++i) sum[i] += weight * values[i];
  }
  a.out.Write(token, col, a.addend.template ReadOrZero<V>(token, col) + sum);
}

template <typename T>
struct CombineBackwardArgs {
  int64_t tokens;
  int picks_each;
  int width;
  Matrix<T> in;
  Matrix<int32_t> rows;
  Matrix<float> weights;
  Matrix<T> d_out, d_in;
  Matrix<float> d_weights;
};

// A warp for each pick. A token's are neighbours, and share `d_out` in cache.
template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads)
    CombineExpertsBackwardKernel(const CombineBackwardArgs<T> a) {
  const int64_t token = ItemOfWarp() / a.picks_each;
  const int64_t j = ItemOfWarp() - token * a.picks_each;
  if (token >= a.tokens) return;
  const int32_t row = Load(a.rows.At(token, j));
  const float weight = Load(a.weights.At(token, j));
  float dot = 0;
  ForVectorsOfLane<V>(a.width, [&](int col) {
    const Floats<V> values = a.in.template Read<V>(row, col);
    Floats<V> d = a.d_out.template Read<V>(token, col);
#pragma unroll
    for (int i = 0; i < V; ++i) {
      dot += values[i] * d[i];
      d[i] *= weight;
    }
    a.d_in.Write(row, col, d);
  });
  dot = ReduceLanes(dot, kWarpSize, Plus());
  if (threadIdx.x == 0) Store(a.d_weights.At(token, j), dot);
}

}  // namespace

cudaError_t Run(const CombineExperts& op, const Queue& queue) {
  return WithVectors<kMostlyCompute>(
      op.in.dtype, {op.in, op.addend, op.out},
      [&]<typename T, int V>(Instance<T, V>) {
        const Cells cells{op.out.rows, op.out.cols / V};
        return Launch(
            queue, CombineExpertsKernel<T, V>, GridOver(cells),
            {cells, static_cast<int>(op.rows.cols), Matrix<T>::Of(op.in),
             Matrix<int32_t>::Of(op.rows), Matrix<float>::Of(op.weights),
             Matrix<T>::Of(op.addend), Matrix<T>::Of(op.out)});
      });
}

cudaError_t Run(const CombineExpertsBackward& op, const Queue& queue) {
  return WithVectors<kMostlyCompute>(
      op.in.dtype, {op.in, op.d_out, op.d_in},
      [&]<typename T, int V>(Instance<T, V>) {
        return Launch(
            queue, CombineExpertsBackwardKernel<T, V>, GridOfWarps(op.in.rows),
            {op.rows.rows, static_cast<int>(op.rows.cols),
             static_cast<int>(op.in.cols), Matrix<T>::Of(op.in),
             Matrix<int32_t>::Of(op.rows), Matrix<float>::Of(op.weights),
             Matrix<T>::Of(op.d_out), Matrix<T>::Of(op.d_in),
             Matrix<float>::Of(op.d_weights)});
      });
}

}  // namespace lockstep::cuda
