// One pass over each operand, a vector a thread.
#include "kernels/cuda/activation.h"
#include "kernels/cuda/launch.h"

namespace lockstep::cuda {
namespace {

template <typename T>
struct ActivationArgs {
  Cells cells;
  Matrix<T> in;
  Matrix<T> out;
  Matrix<T> d_out, d_in;  // Backward only.
};

template <typename T, int V, Activation kKind>
__global__ void __launch_bounds__(kBlockThreads)
    ActivationForwardKernel(const ActivationArgs<T> a) {
  const auto [row, col, inside] = a.cells.template Own<V>();
  if (!inside) return;
  constexpr bool kGated = IsGated(kKind);
  Floats<V> x = a.in.template Read<V>(row, col);
  const Floats<V> up =
      kGated ? a.in.template Read<V>(row, a.cells.vectors_per_row * V + col)
             : x;
#pragma unroll
  for (int i = 0; i < V; ++i)
    x[i] = Activate<kKind>(x[i]).value * UpFactor<kKind>(up[i]).value;
  a.out.Write(row, col, x);
}

template <typename T, int V, Activation kKind>
__global__ void __launch_bounds__(kBlockThreads)
    ActivationBackwardKernel(const ActivationArgs<T> a) {
  const auto [row, col, inside] = a.cells.template Own<V>();
  if (!inside) return;
  constexpr bool kGated = IsGated(kKind);
  const int64_t up_col = a.cells.vectors_per_row * V + col;
  const Floats<V> x = a.in.template Read<V>(row, col);
  const Floats<V> up = kGated ? a.in.template Read<V>(row, up_col) : x;
  const Floats<V> d_out = a.d_out.template Read<V>(row, col);
  const auto [d_x, d_up, out] = GradientsOf<kKind>(x, up, d_out);
  a.d_in.Write(row, col, d_x);
  if (kGated) a.d_in.Write(row, up_col, d_up);
  if (a.out.present()) a.out.Write(row, col, out);
}

template <typename T, int V, Activation kKind>
auto ActivationKernel(bool backward) {
  return backward ? ActivationBackwardKernel<T, V, kKind>
                  : ActivationForwardKernel<T, V, kKind>;
}

cudaError_t LaunchActivation(Activation kind, const Tensor& in,
                             const Tensor& out, const Tensor& d_out,
                             const Tensor& d_in, const Queue& queue) {
  return WithVectors<kMostlyCompute>(
      in.dtype, {in, out, d_out, d_in}, [&]<typename T, int V>(Instance<T, V>) {
        const bool backward = d_in.present();
        auto kernel = ActivationKernel<T, V, Activation::kSwiGlu>(backward);
        if (kind == Activation::kGeluTanh)
          kernel = ActivationKernel<T, V, Activation::kGeluTanh>(backward);
        if (kind == Activation::kGeGlu)
          kernel = ActivationKernel<T, V, Activation::kGeGlu>(backward);
        if (kind == Activation::kClampedSwiGlu)
          kernel = ActivationKernel<T, V, Activation::kClampedSwiGlu>(backward);
        if (kind == Activation::kGeluErf)
          kernel = ActivationKernel<T, V, Activation::kGeluErf>(backward);
        const Cells cells{in.rows, (backward ? d_out : out).cols / V};
        return Launch(queue, kernel, GridOver(cells),
                      {cells, Matrix<T>::Of(in), Matrix<T>::Of(out),
                       Matrix<T>::Of(d_out), Matrix<T>::Of(d_in)});
      });
}

}  // namespace

cudaError_t Run(const ActivationForward& op, const Queue& queue) {
  return LaunchActivation(op.kind, op.in, op.out, {}, {}, queue);
}

cudaError_t Run(const ActivationBackward& op, const Queue& queue) {
  return LaunchActivation(op.kind, op.in, op.out, op.d_out, op.d_in, queue);
}

}  // namespace lockstep::cuda
