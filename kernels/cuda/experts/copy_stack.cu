#include "kernels/cuda/experts/groups.h"
#include "kernels/cuda/launch.h"

namespace lockstep::cuda {
namespace {

template <typename T>
struct CopyStackArgs {
  Cells cells;  // With the matrices' rows one after another.
  int64_t height;
  Matrix<T> in, out;
  int64_t in_spacing, out_spacing;
};

template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads)
    CopyStackKernel(const CopyStackArgs<T> a) {
  const auto [index, col, inside] = a.cells.template Own<V>();
  if (!inside) return;
  const int64_t matrix = index / a.height;
  const int64_t row = index - matrix * a.height;
  a.out.Write(matrix * a.out_spacing + row, col,
              a.in.template ReadOrZero<V>(matrix * a.in_spacing + row, col));
}

}  // namespace

cudaError_t Run(const CopyStack& op, const Queue& queue) {
  const Tensor& out = op.out.first;
  return WithVectors<kMostlyCompute>(
      out.dtype, {AllRowsOf(op.in), AllRowsOf(op.out)},
      [&]<typename T, int V>(Instance<T, V>) {
        const Cells cells{op.out.count * out.rows, out.cols / V};
        return Launch(queue, CopyStackKernel<T, V>, GridOver(cells),
                      {cells, out.rows, Matrix<T>::Of(op.in.first),
                       Matrix<T>::Of(out), op.in.spacing, op.out.spacing});
      });
}

}  // namespace lockstep::cuda
