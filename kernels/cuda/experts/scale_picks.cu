#include "kernels/cuda/launch.h"
#include "kernels/cuda/reduce.h"

namespace lockstep::cuda {
namespace {

template <typename T>
struct ScalePicksArgs {
  Cells cells;
  Matrix<int32_t> picks;
  Matrix<float> weights;
  Matrix<T> scales;
  Matrix<float> out;
};

template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    ScalePicksKernel(const ScalePicksArgs<T> a) {
  const auto [token, j, inside] = a.cells.template Own<1>();
  if (!inside) return;
  const int32_t expert = Load(a.picks.At(token, j));
  Store(a.out.At(token, j),
        Load(a.weights.At(token, j)) * a.scales.template Read<1>(0, expert)[0]);
}

struct ScaleGradientArgs {
  int64_t tokens;
  int picks_each;
  Matrix<int32_t> picks;
  Matrix<float> weights, d_out;
  float* d_scales;
};

constexpr int kScaleGradientThreads = 1024;

// A block for each expert, which looks through all the picks. They are a few
// bytes a token, and the blocks share them in cache.
__global__ void __launch_bounds__(kScaleGradientThreads)
    ScaleGradientKernel(const ScaleGradientArgs a) {
  const auto expert = static_cast<int32_t>(blockIdx.x);
  float sum = 0;
  for (int64_t token = threadIdx.x; token < a.tokens; token += blockDim.x) {
    for (int j = 0; j < a.picks_each; ++j) {
      if (Load(a.picks.At(token, j)) == expert)
        sum += Load(a.d_out.At(token, j)) * Load(a.weights.At(token, j));
    }
  }
  sum = ReduceAcrossX(sum, Plus());
  if (threadIdx.x == 0)
    Store(a.d_scales + expert, Load(a.d_scales + expert) + sum);
}

}  // namespace

// `out` may be `weights` here, which the backward op uses.
cudaError_t Run(const ScalePicks& op, const Queue& queue) {
  return WithType(op.scales.dtype, [&]<typename T>(Instance<T>) {
    const Cells cells{op.picks.rows, op.picks.cols};
    return Launch(
        queue, ScalePicksKernel<T>, GridOver(cells),
        {cells, Matrix<int32_t>::Of(op.picks), Matrix<float>::Of(op.weights),
         Matrix<T>::Of(op.scales), Matrix<float>::Of(op.out)});
  });
}

cudaError_t Run(const ScalePicksBackward& op, const Queue& queue) {
  const ScalePicks& in = op.forward;
  if (op.d_scales.present()) {
    const auto threads = static_cast<int>(std::min<int64_t>(
        kScaleGradientThreads, RoundUp(in.picks.rows, kWarpSize)));
    if (const cudaError_t error = Launch(
            queue, ScaleGradientKernel,
            {.blocks = in.scales.cols,
             .threads = threads,
             .shared_bytes = kReductionBytes},
            {in.picks.rows, static_cast<int>(in.picks.cols),
             Matrix<int32_t>::Of(in.picks), Matrix<float>::Of(in.weights),
             Matrix<float>::Of(op.d_weights), op.d_scales.As<float>()}))
      return error;
  }
  return Run(ScalePicks{in.picks, op.d_weights, in.scales, op.d_weights},
             queue);
}

}  // namespace lockstep::cuda
