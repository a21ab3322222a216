// Sinks are a pass of their own after attention, so every engine has them. A
// team of lanes within a warp takes a head.
#include <bit>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/reduce.h"

namespace lockstep::cuda {
namespace {

template <typename T>
struct SinkArgs {
  static SinkArgs Of(const ApplySinks& op) {
    return {.sinks = Matrix<T>::Of(op.sinks),
            .out = Matrix<T>::Of(op.out),
            .log_sum_exp = Matrix<float>::Of(op.log_sum_exp),
            .tokens = op.out.rows,
            .heads = static_cast<int>(op.sinks.cols),
            .head_size = static_cast<int>(op.out.cols / op.sinks.cols)};
  }

  // A team for each head of so many rows.
  Grid GridFor(int64_t rows, int vector_width) const {
    const int team = std::min<int>(
        kWarpSize, std::bit_ceil<unsigned>(head_size / vector_width));
    return {.blocks = CeilDiv(rows * heads, kBlockThreads / team),
            .threads = team,
            .threads_y = kBlockThreads / team};
  }

  Matrix<T> sinks, out;
  Matrix<float> log_sum_exp;
  int64_t tokens;
  int heads;
  int head_size;
  // Backward only. Slice s has tokens s, s + slices and so on.
  Matrix<T> d_out = {};
  int64_t slices = 0;
  float* slice_sums = nullptr;  // [slices, H]
};

template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads)
    ApplySinksKernel(const SinkArgs<T> a) {
  const int64_t team = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int64_t token = team / a.heads;
  const int64_t head = team - token * a.heads;
  const bool inside = token < a.tokens;
  const float keys = inside ? Load(a.log_sum_exp.At(token, head)) : 0;
  __syncwarp();  // One lane overwrites what they all read.
  if (!inside) return;
  const float sink = a.sinks.template Read<1>(0, head)[0];
  // The lesser of the keys' sum and the sink's term, over the greater.
  const float ratio = Exp2(-kLog2E * fabsf(sink - keys));
  const float share = __fdividef(sink > keys ? ratio : 1, 1 + ratio);
  for (auto col = static_cast<int>(threadIdx.x * V); col < a.head_size;
       col += blockDim.x * V) {
    Floats<V> values = a.out.template Read<V>(token, head * a.head_size + col);
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] *= share;
    a.out.Write(token, head * a.head_size + col, values);
  }
  if (threadIdx.x == 0)
    Store(a.log_sum_exp.At(token, head), fmaxf(keys, sink) + log1pf(ratio));
}

template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads)
    SinkGradientKernel(const SinkArgs<T> a) {
  const int64_t team = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int64_t slice = team / a.heads;
  const int64_t head = team - slice * a.heads;
  // A team past the last only joins in its warp's shuffles.
  const bool inside = slice < a.slices;
  const float sink = a.sinks.template Read<1>(0, head)[0];
  float sum = 0;
  for (int64_t token = slice; inside && token < a.tokens; token += a.slices) {
    float dot = 0;
    for (auto col = static_cast<int>(threadIdx.x * V); col < a.head_size;
         col += blockDim.x * V) {
      const int64_t at = head * a.head_size + col;
      const Floats<V> out = a.out.template Read<V>(token, at);
      const Floats<V> d_out = a.d_out.template Read<V>(token, at);
#pragma unroll
      for (int i = 0; i < V; ++i) dot += out[i] * d_out[i];
    }
    sum -= dot * Exp2(kLog2E * (sink - Load(a.log_sum_exp.At(token, head))));
  }
  sum = ReduceLanes(sum, static_cast<int>(blockDim.x), Plus());
  if (inside && threadIdx.x == 0) Store(a.slice_sums + team, sum);
}

Tensor FirstHeadOf(const ApplySinks& op) {
  return op.out.Cols({0, op.out.cols / op.sinks.cols});
}

}  // namespace

cudaError_t Run(const ApplySinks& op, const Queue& queue) {
  return WithVectors<kMostlyCompute>(
      op.out.dtype, {FirstHeadOf(op)}, [&]<typename T, int V>(Instance<T, V>) {
        const auto args = SinkArgs<T>::Of(op);
        return Launch(queue, ApplySinksKernel<T, V>,
                      args.GridFor(args.tokens, V), args);
      });
}

cudaError_t Run(const SinkGradient& op, const Queue& queue) {
  // Enough to fill any GPU. The cut depends on the shape alone, so that every
  // GPU gives the same bits.
  constexpr int64_t kTeams = 32768;
  constexpr int64_t kLeastTokens = 4;
  const int64_t heads = op.d_sinks.cols;
  const Tensor sums = Tensor::Dense(
      queue.scratch, DType::kF32,
      std::min(CeilDiv(kTeams, heads), CeilDiv(op.d_out.rows, kLeastTokens)),
      heads);
  const cudaError_t error = WithVectors<kMostlyCompute>(
      op.d_out.dtype, {FirstHeadOf(op.forward), op.d_out},
      [&]<typename T, int V>(Instance<T, V>) {
        auto args = SinkArgs<T>::Of(op.forward);
        args.d_out = Matrix<T>::Of(op.d_out);
        args.slices = sums.rows;
        args.slice_sums = sums.As<float>();
        return Launch(queue, SinkGradientKernel<T, V>,
                      args.GridFor(sums.rows, V), args);
      });
  if (error != cudaSuccess) return error;
  Queue rest = queue;
  rest.scratch += RoundUp(sums.bytes(), 256);
  return Run(AddRows{sums, op.d_sinks}, rest);
}

}  // namespace lockstep::cuda
