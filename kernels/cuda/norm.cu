// A team of blockDim.x threads keeps one group of a row in registers, so each
// operand is read or written once. For an FP32 residual stream that is 12 bytes
// an element forward, and 16 backward; for a BF16 one, 4 and 8.
#include <bit>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/reduce.h"

namespace lockstep::cuda {
namespace {

constexpr int kValuesPerThread = 8;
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

// Rope, for kernels in which a thread has a vector of either half of a head. It
// reads the other half's again, from the cache.
struct HeadRotation {
  static __device__ int Partner(int col, int width) {
    return col < width / 2 ? col + width / 2 : col - width / 2;
  }

  template <int V>
  __device__ __forceinline__ Floats<V> Turn(Floats<V> own,
                                            const Floats<V>& partner,
                                            int64_t row, int col, int width,
                                            float direction) const {
    const int half = width / 2;
    const int32_t position = Load(positions + row);
    const Floats<V> cos = table.Read<V>(position, col % half);
    const Floats<V> sin = table.Read<V>(position, half + col % half);
    for (int j = 0; j < V; ++j)
      own[j] = own[j] * cos[j] +
               partner[j] * (sin[j] * (col < half ? -direction : direction));
    return own;
  }

  const int32_t* positions;
  Matrix<float> table;
};

template <typename T, typename X>
struct NormForwardArgs {
  Groups groups;
  bool centred;
  float epsilon;
  Matrix<X> x;
  Matrix<T> addend, weight, bias, out;
  Matrix<float> sum, stats;
  HeadRotation rotation;
  float weight_offset;
};

template <typename T, typename X, bool kRotates, int V>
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

    if constexpr (std::is_same_v<X, float>) {
      if (a.sum.present()) a.sum.Write(group.row, first + col, x[i]);
    }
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
    for (int j = 0; j < V; ++j)
      out[j] += x[i][j] * scale * (weight[j] + a.weight_offset);
    if constexpr (kRotates) {
      const int other = HeadRotation::Partner(col, group.width);
      const Floats<V> other_weight = a.weight.template Read<V>(0, other);
      Floats<V> partner = a.x.template Read<V>(group.row, first + other);
      for (int j = 0; j < V; ++j)
        partner[j] =
            (partner[j] - mean) * scale * (other_weight[j] + a.weight_offset);
      out = a.rotation.Turn(out, partner, group.row, col, group.width, 1);
    }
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
  Matrix<float> stats;
  Matrix<X> d_residual;  // May be `d_x`.

  // A row for each team, which SumPartsKernel then adds up.
  Matrix<float> d_weight_parts, d_bias_parts;
  HeadRotation rotation;
  float weight_offset;
};

// The grid is small enough to be resident at once. Each team takes many groups,
// and keeps its part of the parameters' gradients in registers meanwhile.
template <typename T, typename X, bool kRotates, int V>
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
    // The residual stream's gradient has the stream's type.
    Stored<X, V> residual[kVectors] = {};
    ForOwnVectors<V>(group.width, [&](int i, int col) {
      x[i] = a.x.template ReadStored<V>(group.row, first + col);
      d_out[i] = a.d_out.template ReadStored<V>(group.row, first + col);

      if (!kRotates && a.d_residual.present())
        residual[i] =
            a.d_residual.template ReadStored<V>(group.row, first + col);
    });
    Floats<V> normal[kVectors] = {};
    Floats<V> d_normal[kVectors] = {};
    Floats<2> sums{};
    ForOwnVectors<V>(group.width, [&](int i, int col) {
      normal[i] = Widen(x[i]);
      d_normal[i] = Widen(d_out[i]);
      if constexpr (kRotates) {
        // The reduction below comes between this read and the other's write.
        const int other = HeadRotation::Partner(col, group.width);
        d_normal[i] = a.rotation.Turn(
            d_normal[i], a.d_out.template Read<V>(group.row, first + other),
            group.row, col, group.width, -1);
      }

      const Floats<V> weight = a.weight.template Read<V>(0, col);
      for (int j = 0; j < V; ++j) {
        normal[i][j] = (normal[i][j] - mean) * scale;
        d_weight[i][j] += d_normal[i][j] * normal[i][j];
        if constexpr (!kRotates) d_bias[i][j] += d_normal[i][j];
        d_normal[i][j] *= weight[j] + a.weight_offset;
        sums[0] += d_normal[i][j];
        sums[1] += d_normal[i][j] * normal[i][j];
      }
    });
    sums = ReduceAcrossX(sums, Plus());
    const float offset = a.centred ? sums[0] * share : 0;
    const float projection = sums[1] * share;
    ForOwnVectors<V>(group.width, [&](int i, int col) {
      Floats<V> d_x = Widen(residual[i]);
      for (int j = 0; j < V; ++j)
        d_x[j] += scale * (d_normal[i][j] - offset - normal[i][j] * projection);
      if (!std::is_same_v<X, T> ||
          static_cast<void*>(a.d_residual.data) != a.d_x.data) {
        if (a.d_residual.present())
          a.d_residual.Write(group.row, first + col, d_x);
      }
      a.d_x.Write(group.row, first + col, d_x);
    });
  }
  const int64_t team = blockIdx.x * blockDim.y + threadIdx.y;
  ForOwnVectors<V>(a.groups.width, [&](int i, int col) {
    if (a.d_weight_parts.present())
      a.d_weight_parts.Write(team, col, d_weight[i]);
    if (a.d_bias_parts.present()) a.d_bias_parts.Write(team, col, d_bias[i]);
  });
}

struct SumPartsArgs {
  // The weight's, then the bias's. A row of the grid takes each.
  Matrix<float> parts[2];
  Matrix<float> totals[2];
  int rows;
  int cols;
};

// A block is 32 columns by 32 warps, which take the rows in turn.
__global__ void __launch_bounds__(kWarpSize* kWarpSize)
    SumPartsKernel(const SumPartsArgs a) {
  const Matrix<float> parts = blockIdx.y == 0 ? a.parts[0] : a.parts[1];
  const Matrix<float> total = blockIdx.y == 0 ? a.totals[0] : a.totals[1];
  const auto col = static_cast<int>(blockIdx.x * kWarpSize + threadIdx.x);
  const bool inside = col < a.cols && total.present();
  float sum = 0;
#pragma unroll 8
  for (auto row = static_cast<int>(threadIdx.y); inside && row < a.rows;
       row += kWarpSize)
    sum += Load(parts.At(row, col));
  auto* sums = reinterpret_cast<float*>(SharedMemory());
  sums[threadIdx.y * kWarpSize + threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || !inside) return;
  for (int warp = 1; warp < kWarpSize; ++warp)
    sum += sums[warp * kWarpSize + threadIdx.x];
  Store(total.At(0, col), Load(total.At(0, col)) + sum);
}

template <typename T, typename X, bool kRotates, int V>
cudaError_t Normalize(const NormForward& op, const Queue& queue) {
  const Groups groups = Groups::Of(op.x, op.weight);
  return Launch(queue, NormForwardKernel<T, X, kRotates, V>, TeamsFor(groups),
                {groups,
                 op.kind == NormKind::kLayerNorm,
                 static_cast<float>(op.epsilon),
                 Matrix<X>::Of(op.x),
                 Matrix<T>::Of(op.addend),
                 Matrix<T>::Of(op.weight),
                 Matrix<T>::Of(op.bias),
                 Matrix<T>::Of(op.out),
                 Matrix<float>::Of(op.sum),
                 Matrix<float>::Of(op.stats),
                 {op.positions.As<int32_t>(), Matrix<float>::Of(op.rope_table)},
                 op.weight_offset});
}

template <typename T, typename X, bool kRotates, int V>
cudaError_t Normalize(const NormBackward& op, const Queue& queue) {
  const Groups groups = Groups::Of(op.x, op.weight);
  Grid grid = TeamsFor(groups);
  const bool has_parts = op.d_weight.present() || op.d_bias.present();
  // Registers allow kMaxTeam threads on a multiprocessor.
  if (has_parts)
    grid.blocks = std::min<int64_t>(
        grid.blocks,
        queue.multiprocessors * (kMaxTeam / (grid.threads * grid.threads_y)));
  const int64_t teams = grid.blocks * grid.threads_y;
  const auto parts_of = [&](const Tensor& gradient, int index) {
    float* data =
        reinterpret_cast<float*>(queue.scratch) + index * teams * groups.width;
    return Matrix<float>{gradient.present() ? data : nullptr, groups.width};
  };
  const SumPartsArgs sums{
      {parts_of(op.d_weight, 0), parts_of(op.d_bias, 1)},
      {Matrix<float>::Of(op.d_weight), Matrix<float>::Of(op.d_bias)},
      static_cast<int>(teams),
      groups.width};
  const cudaError_t error =
      Launch(queue, NormBackwardKernel<T, X, kRotates, V>, grid,
             {groups,
              op.kind == NormKind::kLayerNorm,
              Matrix<X>::Of(op.x),
              Matrix<T>::Of(op.weight),
              Matrix<T>::Of(op.d_out),
              Matrix<T>::Of(op.d_x),
              Matrix<float>::Of(op.stats),
              Matrix<X>::Of(op.accumulate ? op.d_x : op.d_residual),
              sums.parts[0],
              sums.parts[1],
              {op.positions.As<int32_t>(), Matrix<float>::Of(op.rope_table)},
              op.weight_offset});
  if (error != cudaSuccess || !has_parts) return error;
  return Launch(queue, SumPartsKernel,
                {.blocks = CeilDiv(groups.width, kWarpSize),
                 .blocks_y = op.d_bias.present() ? 2 : 1,
                 .threads = kWarpSize,
                 .threads_y = kWarpSize,
                 .shared_bytes = kWarpSize * kWarpSize * sizeof(float)},
                sums);
}

template <typename NormOp>
cudaError_t RunNorm(const NormOp& op, DType compute,
                    std::initializer_list<Tensor> tensors, const Queue& queue) {
  if (op.weight.cols > kMaxNormWidth) return cudaErrorNotSupported;
  if (op.x.dtype != compute) {
    return WithVectors<kMostlyFp32>(
        compute, tensors, [&]<typename T, int V>(Instance<T, V>) {
          return Normalize<T, float, false, V>(op, queue);
        });
  }
  return WithVectors<kMostlyCompute>(
      compute, tensors, [&]<typename T, int V>(Instance<T, V>) {
        return op.rope_table.present() ? Normalize<T, T, true, V>(op, queue)
                                       : Normalize<T, T, false, V>(op, queue);
      });
}

Tensor CosinesOf(const Tensor& table) {
  return table.Cols({0, table.cols / 2});
}

}  // namespace

cudaError_t Run(const NormForward& op, const Queue& queue) {
  return RunNorm(op, op.out.dtype,
                 {op.x, op.addend, op.sum, op.weight, op.bias, op.out,
                  CosinesOf(op.rope_table)},
                 queue);
}

cudaError_t Run(const NormBackward& op, const Queue& queue) {
  return RunNorm(op, op.d_x.dtype,
                 {op.x, op.weight, op.d_out, op.d_residual, op.d_x,
                  CosinesOf(op.rope_table)},
                 queue);
}

}  // namespace lockstep::cuda
