// A thread keeps a few columns' weights in registers, and takes them along a
// run of tokens. The rows that neighbouring tokens share come from the cache.
#include "kernels/cuda/activation.h"
#include "kernels/cuda/launch.h"
#include "kernels/cuda/reduce.h"
#include "kernels/cuda/teams.h"

namespace lockstep::cuda {
namespace {

constexpr int kMostTaps = kMaxConvolutionTaps;
constexpr int64_t kConvolutionRun = 32;

template <typename T>
struct ConvolutionArgs {
  static ConvolutionArgs Of(const ConvolutionForward& op) {
    return {.in = Matrix<T>::Of(op.in),
            .weight = Matrix<T>::Of(op.weight),
            .out = Matrix<T>::Of(op.out),
            .tail = Matrix<T>::Of(op.tail),
            .positions = op.positions.As<int32_t>(),
            .tokens = op.in.rows,
            .run = std::min(op.in.rows, kConvolutionRun),
            .cols = static_cast<int>(op.in.cols),
            .taps = static_cast<int>(op.weight.cols),
            .team_cols = static_cast<int>(
                op.head_size > 0 ? op.head_size
                                 : std::min(op.in.cols, kMaxDeltaHeadSize)),
            .normalizes = op.head_size > 0};
  }

  Grid GridOfTeams() const {
    const int team = TeamFor(team_cols);
    return {.blocks = CeilDiv(CeilDiv(tokens, run) * CeilDiv(cols, team_cols),
                              kBlockThreads / team),
            .threads = team,
            .threads_y = kBlockThreads / team};
  }

  // What meets the token so far back.
  __device__ float Weight(int64_t col, int back) const {
    return back < taps ? weight.template Read<1>(col, taps - 1 - back)[0] : 0;
  }

  // Negative tokens are in the tail.
  template <int V>
  __device__ Floats<V> Input(int64_t token, int64_t col) const {
    const Matrix<T> row{
        token < 0 ? tail.At(taps - 1 + token, 0) : in.At(token, 0), 0};
    return row.template Read<V>(0, col);
  }

  Matrix<T> in, weight, out, tail;
  const int32_t* positions;
  int64_t tokens;
  int64_t run;
  int cols;
  int taps;
  int team_cols;
  bool normalizes;
  // Backward only.
  Matrix<T> d_out = {}, d_in = {};
  Matrix<float> d_weight = {};
  float* run_sums = nullptr;  // [runs, W, C], by how far back
};

// A team takes a head. With d_out, it replaces that by the gradient before the
// SiLU instead of writing the result.
template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads)
    ConvolutionKernel(const ConvolutionArgs<T> a) {
  const int heads = (a.cols + a.team_cols - 1) / a.team_cols;
  const int64_t team = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int left = static_cast<int>(team % heads) * a.team_cols;
  const int64_t first = team / heads * a.run;
  const int width = min(a.team_cols, a.cols - left);
  const auto lanes = static_cast<int>(blockDim.x);
  Floats<kValuesPerThread> weights[kMostTaps] = {};
  ForOwnVectors<V>(first < a.tokens ? width : 0, [&](int i, int col) {
#pragma unroll
    for (int j = 0; j < V * kMostTaps; ++j)
      weights[j / V][i * V + j % V] = a.Weight(left + col + j % V, j / V);
  });

#pragma unroll 1
  for (int64_t token = first; token < first + a.run; ++token) {
    // Past the last token, a team only joins in its warp's shuffles.
    const int own = token < a.tokens ? width : 0;
    int64_t reach = own > 0 ? min(Load(a.positions + token), a.taps - 1) : 0;
    if (!a.tail.present()) reach = min(reach, token);
    Floats<kValuesPerThread> values{}, slopes{}, d_out{};
    Floats<2> sums{};  // Of the squares, and of their products with d_out.
    ForOwnVectors<V>(own, [&](int i, int col) {
      Floats<V> sum{};
#pragma unroll
      for (int back = 0; back < kMostTaps; ++back) {
        if (back > reach) continue;
        const Floats<V> x = a.template Input<V>(token - back, left + col);
#pragma unroll
        for (int j = 0; j < V; ++j) sum[j] += x[j] * weights[back][i * V + j];
      }
      const Floats<V> d = a.d_out.template ReadOrZero<V>(token, left + col);
#pragma unroll
      for (int j = 0; j < V; ++j) {
        const auto [value, slope] = Activate<Activation::kSwiGlu>(sum[j]);
        values[i * V + j] = value;
        slopes[i * V + j] = slope;
        d_out[i * V + j] = d[j];
        sums[0] += value * value;
        sums[1] += value * d[j];
      }
    });
    float scale = 1;
    float along = 0;
    if (a.normalizes) {
      sums = ReduceLanes(sums, lanes, Plus());
      scale = rsqrtf(sums[0] + kL2NormEpsilon);
      along = sums[1] * scale * scale;
    }
    ForOwnVectors<V>(own, [&](int i, int col) {
      Floats<V> result;
#pragma unroll
      for (int j = 0; j < V; ++j) {
        const int at = i * V + j;
        result[j] = scale * (a.d_out.present()
                                 ? (d_out[at] - along * values[at]) * slopes[at]
                                 : values[at]);
      }
      a.out.Write(token, left + col, result);
    });
  }
}

template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    ConvolutionTailKernel(const ConvolutionArgs<T> a) {
  const auto [unused, col, inside] = Cells{1, a.cols}.Own<1>();
  if (!inside) return;
  for (int row = 0; row < a.taps - 1; ++row) {
    a.tail.Write(row, col,
                 a.template Input<1>(a.tokens - (a.taps - 1) + row, col));
  }
}

// d_out holds the gradient before the SiLU.
template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads)
    ConvolutionInputGradientKernel(const ConvolutionArgs<T> a) {
  const auto [run, col, inside] =
      Cells{(a.tokens + a.run - 1) / a.run, a.cols / V}.Own<V>();
  if (!inside) return;
  Floats<V> weights[kMostTaps], d_weights[kMostTaps] = {};
#pragma unroll
  for (int j = 0; j < V * kMostTaps; ++j)
    weights[j / V][j % V] = a.Weight(col + j % V, j / V);
  const int64_t end = min((run + 1) * a.run, a.tokens);
#pragma unroll 1
  for (int64_t token = run * a.run; token < end; ++token) {
    const Floats<V> x = a.in.template Read<V>(token, col);
    Floats<V> d_in{};
#pragma unroll
    for (int back = 0; back < kMostTaps; ++back) {
      const int64_t reader = token + back;
      if (back >= a.taps || reader >= a.tokens ||
          Load(a.positions + reader) < back)
        continue;
      const Floats<V> d = a.d_out.template Read<V>(reader, col);
#pragma unroll
      for (int j = 0; j < V; ++j) {
        d_in[j] += d[j] * weights[back][j];
        d_weights[back][j] += d[j] * x[j];
      }
    }
    a.d_in.Write(token, col, d_in);
  }
  if (!a.d_weight.present()) return;
  const Matrix<float> sums{a.run_sums, a.cols};
#pragma unroll
  for (int back = 0; back < kMostTaps; ++back) {
    if (back < a.taps) sums.Write(run * a.taps + back, col, d_weights[back]);
  }
}

template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    ConvolutionWeightGradientKernel(const ConvolutionArgs<T> a) {
  const auto [back, col, inside] = Cells{a.taps, a.cols}.Own<1>();
  if (!inside) return;
  float sum = 0;
  for (int64_t run = 0; run * a.run < a.tokens; ++run)
    sum += Load(a.run_sums + (run * a.taps + back) * a.cols + col);
  float* const total = a.d_weight.At(col, a.taps - 1 - back);
  Store(total, Load(total) + sum);
}

// Its columns must be whole vectors too.
Tensor FirstConvolvedHead(const ConvolutionForward& op) {
  return op.in.Cols({0, op.head_size});
}

}  // namespace

cudaError_t Run(const ConvolutionForward& op, const Queue& queue) {
  return WithVectors<kMostlyCompute>(
      op.in.dtype, {op.in, FirstConvolvedHead(op), op.out, op.tail},
      [&]<typename T, int V>(Instance<T, V>) {
        const auto args = ConvolutionArgs<T>::Of(op);
        const cudaError_t error =
            Launch(queue, ConvolutionKernel<T, V>, args.GridOfTeams(), args);
        if (error != cudaSuccess || !op.tail.present()) return error;
        return Launch(queue, ConvolutionTailKernel<T>, GridOver({1, args.cols}),
                      args);
      });
}

cudaError_t Run(const ConvolutionBackward& op, const Queue& queue) {
  const ConvolutionForward& in = op.forward;
  const int64_t most_runs = kScratchBytes / (4 * in.weight.size());
  if (most_runs == 0) return cudaErrorInvalidValue;
  return WithVectors<kMostlyCompute>(
      in.in.dtype, {in.in, FirstConvolvedHead(in), op.d_out, op.d_in},
      [&]<typename T, int V>(Instance<T, V>) {
        auto args = ConvolutionArgs<T>::Of(in);
        args.out = args.d_out = Matrix<T>::Of(op.d_out);
        args.d_in = Matrix<T>::Of(op.d_in);
        args.d_weight = Matrix<float>::Of(op.d_weight);
        args.run_sums = reinterpret_cast<float*>(queue.scratch);
        cudaError_t error =
            Launch(queue, ConvolutionKernel<T, V>, args.GridOfTeams(), args);
        if (error != cudaSuccess) return error;
        args.run = std::max(args.run, CeilDiv(args.tokens, most_runs));
        error = Launch(
            queue, ConvolutionInputGradientKernel<T, V>,
            GridOver({CeilDiv(args.tokens, args.run), args.cols / V}), args);
        if (error != cudaSuccess || !op.d_weight.present()) return error;
        return Launch(queue, ConvolutionWeightGradientKernel<T>,
                      GridOver({args.taps, args.cols}), args);
      });
}

}  // namespace lockstep::cuda
