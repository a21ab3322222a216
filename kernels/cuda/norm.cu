// A team of blockDim.x threads keeps one group of a row in registers, so each
// operand is read or written once. For the residual stream in BF16 that is 12
// bytes an element forward, and 16 backward.
#include <bit>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/reduce.h"

namespace lockstep::cuda {
namespace {

constexpr int kValuesPerThread = 16;
constexpr int kMaxTeam = kMaxNormWidth / kValuesPerThread;

// The groups of all rows, numbered row after row.
struct Groups {
  struct Group {
    int64_t row;
    int index;  // Within the row.
    int width;  // 0 past the last group: such a team only joins in barriers.
  };

  static Groups Of(const Tensor& x, const Tensor& weight) {
    const int64_t per_row = x.cols / weight.cols;
    return {x.rows * per_row, static_cast<int>(per_row),
            static_cast<int>(weight.cols)};
  }

  __device__ Group operator[](int64_t number) const {
    const int64_t row = per_row == 1 ? number : number / per_row;
    return {row, static_cast<int>(number - row * per_row),
            number < count ? width : 0};
  }

  int64_t count;
  int per_row;
  int width;
};

Grid TeamsFor(const Groups& groups) {
  const auto needed =
      static_cast<unsigned>(CeilDiv(groups.width, kValuesPerThread));
  const auto team = static_cast<int>(
      needed < kWarpSize ? std::bit_ceil(needed) : RoundUp(needed, kWarpSize));
  const int teams = std::max(1, kBlockThreads / 2 / team);
  return {.blocks = CeilDiv(groups.count, teams),
          .threads = team,
          .threads_y = teams,
          .shared_bytes = kReductionBytes};
}

// Calls function(i, col) for the i-th of this thread's vectors in a group.
template <int V, typename Function>
__device__ __forceinline__ void ForOwnVectors(int width, Function function) {
#pragma unroll
  for (int i = 0; i < kValuesPerThread / V; ++i) {
    const auto col = static_cast<int>((i * blockDim.x + threadIdx.x) * V);
    if (col < width) function(i, col);
  }
}

template <typename T, typename X>
struct NormForwardArgs {
  Groups groups;
  bool centred;
  float epsilon;
  Matrix<X> x;
  Matrix<T> addend, weight, bias, out;
  Matrix<float> sum, stats;
};

template <typename T, typename X, int V>
__global__ void __launch_bounds__(kMaxTeam)
    NormForwardKernel(const NormForwardArgs<T, X> a) {
  const Groups::Group group =
      a.groups[int64_t{blockIdx.x} * blockDim.y + threadIdx.y];
  const int first = group.index * group.width;
  const float share = 1.0F / static_cast<float>(a.groups.width);
  constexpr int kVectors = kValuesPerThread / V;
  // All loads come before any use, so that they are in flight together.
  Stored<X, V> stored[kVectors] = {};
  Stored<T, V> addend[kVectors] = {};
  ForOwnVectors<V>(group.width, [&](int i, int col) {
    stored[i] = a.x.template ReadStored<V>(group.row, first + col);
    if (a.addend.present())
      addend[i] = a.addend.template ReadStored<V>(group.row, first + col);
  });
  Floats<V> x[kVectors] = {};
  float total = 0;
  ForOwnVectors<V>(group.width, [&](int i, int col) {
    x[i] = Widen(stored[i]) + Widen(addend[i]);

    if (a.sum.present()) a.sum.Write(group.row, first + col, x[i]);
    for (int j = 0; j < V; ++j) total += x[i][j];
  });
  const float mean = a.centred ? ReduceAcrossX(total, Plus()) * share : 0;
  float squares = 0;
  ForOwnVectors<V>(group.width, [&](int i, int /*col*/) {
    for (int j = 0; j < V; ++j) {
      x[i][j] -= mean;
      squares += x[i][j] * x[i][j];
    }
  });
  const float scale =
      rsqrtf(ReduceAcrossX(squares, Plus()) * share + a.epsilon);
  ForOwnVectors<V>(group.width, [&](int i, int col) {
    const Floats<V> weight = a.weight.template Read<V>(0, col);
    Floats<V> out = a.bias.template ReadOrZero<V>(0, col);
    for (int j = 0; j < V; ++j) out[j] += x[i][j] * scale * weight[j];
    a.out.Write(group.row, first + col, out);
  });
  if (threadIdx.x == 0 && group.width > 0) {
    Store(a.stats.At(group.row, 2 * group.index), mean);
    Store(a.stats.At(group.row, 2 * group.index + 1), scale);
  }
}

template <typename T, typename X>
struct NormBackwardArgs {
  Groups groups;
  bool centred;
  Matrix<X> x;
  Matrix<T> weight, d_out, d_x;
  Matrix<float> stats, d_residual;
  // A row for each team, which AddRows then sums.
  Matrix<float> d_weight_parts, d_bias_parts;
};

// The grid is small enough to be resident at once. Each team takes many groups,
// and keeps its part of the parameters' gradients in registers meanwhile.
template <typename T, typename X, int V>
__global__ void __launch_bounds__(kMaxTeam)
    NormBackwardKernel(const NormBackwardArgs<T, X> a) {
  constexpr int kVectors = kValuesPerThread / V;
  const float share = 1.0F / static_cast<float>(a.groups.width);
  Floats<V> d_weight[kVectors] = {};
  Floats<V> d_bias[kVectors] = {};
  for (int64_t number = int64_t{blockIdx.x} * blockDim.y;
       number < a.groups.count; number += gridDim.x * blockDim.y) {
    const Groups::Group group = a.groups[number + threadIdx.y];
    const int first = group.index * group.width;
    const float* stats = a.stats.At(group.row, 2 * group.index);
    const float mean = group.width > 0 ? Load(stats) : 0;
    const float scale = group.width > 0 ? Load(stats + 1) : 0;
    Stored<X, V> x[kVectors] = {};
    Stored<T, V> d_out[kVectors] = {};
    Floats<V> d_x[kVectors] = {};
    ForOwnVectors<V>(group.width, [&](int i, int col) {
      x[i] = a.x.template ReadStored<V>(group.row, first + col);
      d_out[i] = a.d_out.template ReadStored<V>(group.row, first + col);

      d_x[i] = a.d_residual.template ReadOrZero<V>(group.row, first + col);
    });
    Floats<V> normal[kVectors] = {};
    Floats<V> d_normal[kVectors] = {};
    Floats<2> sums{};
    ForOwnVectors<V>(group.width, [&](int i, int col) {
      normal[i] = Widen(x[i]);
      d_normal[i] = Widen(d_out[i]);

      const Floats<V> weight = a.weight.template Read<V>(0, col);
      for (int j = 0; j < V; ++j) {
        normal[i][j] = (normal[i][j] - mean) * scale;
        d_weight[i][j] += d_normal[i][j] * normal[i][j];
        d_bias[i][j] += d_normal[i][j];
        d_normal[i][j] *= weight[j];
        sums[0] += d_normal[i][j];
        sums[1] += d_normal[i][j] * normal[i][j];
      }
    });
    sums = ReduceAcrossX(sums, Plus());
    const float offset = a.centred ? sums[0] * share : 0;
    const float projection = sums[1] * share;
    ForOwnVectors<V>(group.width, [&](int i, int col) {
      for (int j = 0; j < V; ++j) {
        d_x[i][j] +=
            scale * (d_normal[i][j] - offset - normal[i][j] * projection);
      }
      if (a.d_residual.present())
        a.d_residual.Write(group.row, first + col, d_x[i]);
      a.d_x.Write(group.row, first + col, d_x[i]);
    });
  }
  const int64_t team = blockIdx.x * blockDim.y + threadIdx.y;
  ForOwnVectors<V>(a.groups.width, [&](int i, int col) {
    if (a.d_weight_parts.present())
      a.d_weight_parts.Write(team, col, d_weight[i]);
    if (a.d_bias_parts.present()) a.d_bias_parts.Write(team, col, d_bias[i]);
  });
}

template <typename T, typename X, int V>
cudaError_t NormalizeForward(const NormForward& op, const Queue& queue) {
  const Groups groups = Groups::Of(op.x, op.weight);
  return Launch(
      queue, NormForwardKernel<T, X, V>, TeamsFor(groups),
      {groups, op.kind == NormKind::kLayerNorm, static_cast<float>(op.epsilon),
       Matrix<X>::Of(op.x), Matrix<T>::Of(op.addend), Matrix<T>::Of(op.weight),
       Matrix<T>::Of(op.bias), Matrix<T>::Of(op.out), Matrix<float>::Of(op.sum),
       Matrix<float>::Of(op.stats)});
}

template <typename T, typename X, int V>
cudaError_t NormalizeBackward(const NormBackward& op, const Queue& queue) {
  const Groups groups = Groups::Of(op.x, op.weight);
  Grid grid = TeamsFor(groups);
  // Registers allow kMaxTeam threads on a multiprocessor.
  grid.blocks = std::min<int64_t>(
      grid.blocks,
      queue.multiprocessors * (kMaxTeam / (grid.threads * grid.threads_y)));
  Queue rest = queue;
  const auto parts_of = [&](const Tensor& gradient) {
    if (!gradient.present()) return gradient;
    const Tensor parts = Tensor::Dense(
        rest.scratch, DType::kF32, grid.blocks * grid.threads_y, groups.width);
    rest.scratch += RoundUp(parts.bytes(), 256);
    return parts;
  };
  const AddRows sums[] = {{parts_of(op.d_weight), op.d_weight},
                          {parts_of(op.d_bias), op.d_bias}};
  cudaError_t error = Launch(
      queue, NormBackwardKernel<T, X, V>, grid,
      {groups, op.kind == NormKind::kLayerNorm, Matrix<X>::Of(op.x),
       Matrix<T>::Of(op.weight), Matrix<T>::Of(op.d_out), Matrix<T>::Of(op.d_x),
       Matrix<float>::Of(op.stats), Matrix<float>::Of(op.d_residual),
       Matrix<float>::Of(sums[0].in), Matrix<float>::Of(sums[1].in)});
  for (const AddRows& sum : sums) {
    if (error == cudaSuccess && sum.out.present()) error = Run(sum, rest);
  }
  return error;
}

}  // namespace

cudaError_t Run(const NormForward& op, const Queue& queue) {
  if (op.weight.cols > kMaxNormWidth) return cudaErrorNotSupported;
  return WithVectors<kMostlyFp32>(
      op.out.dtype, {op.x, op.addend, op.sum, op.weight, op.bias, op.out},
      [&]<typename T, int V>(Instance<T, V>) {
        return op.x.dtype == DType::kF32
                   ? NormalizeForward<T, float, V>(op, queue)
                   : NormalizeForward<T, T, V>(op, queue);
      });
}

cudaError_t Run(const NormBackward& op, const Queue& queue) {
  if (op.weight.cols > kMaxNormWidth) return cudaErrorNotSupported;
  return WithVectors<kMostlyFp32>(
      op.d_x.dtype, {op.x, op.weight, op.d_out, op.d_residual, op.d_x},
      [&]<typename T, int V>(Instance<T, V>) {
        return op.x.dtype == DType::kF32
                   ? NormalizeBackward<T, float, V>(op, queue)
                   : NormalizeBackward<T, T, V>(op, queue);
      });
}

}  // namespace lockstep::cuda
