#include "kernels/cuda/launch.h"

namespace lockstep::cuda {
namespace {

template <typename T, typename Residual>
struct LookUpArgs {
  Cells cells;
  const int32_t* tokens;
  const int32_t* positions;
  Matrix<T> token_table;
  Matrix<T> position_table;
  Matrix<Residual> out;
};

template <typename T, typename Residual, int V>
__global__ void __launch_bounds__(kBlockThreads)
    EmbeddingForwardKernel(const LookUpArgs<T, Residual> a) {
  const auto [row, col, inside] = a.cells.template Own<V>();
  if (!inside) return;
  Floats<V> sum = a.token_table.template Read<V>(Load(a.tokens + row), col);
  if (a.position_table.present())
    sum = sum + a.position_table.template Read<V>(Load(a.positions + row), col);
  a.out.Write(row, col, sum);
}

template <typename T, typename Residual>
struct ScatterArgs {
  const int32_t* ids;
  Matrix<Residual> d_out;
  Matrix<T> d_table;
  int64_t rows;
  int64_t cols;
  int32_t skipped_id;
  int32_t first_id;  // Of the table's rows.
  int32_t end_id;
};

struct Match {
  int32_t row;
  int32_t id;
};

// The tokens that each warp searches between barriers, and those that it found.
constexpr int kSearchSpan = 256;
constexpr int kSearchWarps = kBlockThreads / kWarpSize;
struct Matches {
  Match found[kSearchWarps][kSearchSpan];
  int count[kSearchWarps];
};

// Lists, in order, the tokens of a warp's span whose ids this block owns.
template <typename T, typename Residual>
__device__ void FindOwnTokens(const ScatterArgs<T, Residual>& a, int64_t first,
                              Matches& matches) {
  const unsigned warp = threadIdx.x / kWarpSize;
  const unsigned lane = threadIdx.x % kWarpSize;
  const int64_t begin = first + warp * kSearchSpan;
  const int64_t end = min(begin + kSearchSpan, a.rows);
  int count = 0;
  for (int64_t next = begin; next < end; next += kWarpSize) {
    const int64_t row = next + lane;
    const int32_t id = row < end ? Load(a.ids + row) : a.skipped_id;
    const bool ours = id != a.skipped_id && id >= a.first_id && id < a.end_id &&
                      id % gridDim.x == blockIdx.x;
    const unsigned votes = __ballot_sync(kWholeWarp, ours);
    if (ours) {
      matches.found[warp][count + __popc(votes & ((1U << lane) - 1))] = {
          static_cast<int32_t>(row), id - a.first_id};
    }
    count += __popc(votes);
  }
  if (lane == 0) matches.count[warp] = count;
}

// d_table[ids[i]] += d_out[i], in the order of i, with no atomics and no sort:
// a block owns the ids that equal its index modulo the grid, and searches all
// the ids for them, which the L2 cache serves. A frequent id's sum stays in
// registers while its rows are loaded several at a time.
template <typename T, typename Residual, int V>
__global__ void __launch_bounds__(kBlockThreads)
    EmbeddingBackwardKernel(const ScatterArgs<T, Residual> a) {
  constexpr int kAtOnce = 8;
  auto& matches = *reinterpret_cast<Matches*>(SharedMemory());
  const int64_t col = (int64_t{blockIdx.y} * kBlockThreads + threadIdx.x) * V;
  int32_t held_id = -1;
  Floats<V> sum{};
  for (int64_t first = 0; first < a.rows; first += kSearchWarps * kSearchSpan) {
    FindOwnTokens(a, first, matches);
    __syncthreads();
    for (int warp = 0; warp < kSearchWarps && col < a.cols; ++warp) {
      const Match* found = matches.found[warp];
      for (int left = matches.count[warp]; left > 0;
           left -= kAtOnce, found += kAtOnce) {
        Floats<V> gradients[kAtOnce] = {};
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (i < left)
            gradients[i] = a.d_out.template Read<V>(found[i].row, col);
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (i >= left) break;
          if (found[i].id != held_id) {
            if (held_id >= 0) a.d_table.Write(held_id, col, sum);
            held_id = found[i].id;
            sum = a.d_table.template Read<V>(held_id, col);
          }
          sum = sum + gradients[i];
        }
      }
    }
    __syncthreads();
  }
  if (held_id >= 0) a.d_table.Write(held_id, col, sum);
}

cudaError_t Scatter(const Tensor& ids, const Tensor& d_out,
                    const Tensor& d_table, int32_t first_id, int32_t skipped_id,
                    const Queue& queue) {
  if (!d_table.present()) return cudaSuccess;
  constexpr int64_t kMostOwners = 1024;
  constexpr int64_t kTokensPerOwner = 16;
  const auto launch = [&]<typename T, typename Residual, int V>(
                          Instance<T, V>, Instance<Residual>) {
    return Launch(
        queue, EmbeddingBackwardKernel<T, Residual, V>,
        {.blocks = std::min(kMostOwners, CeilDiv(d_out.rows, kTokensPerOwner)),
         .blocks_y = CeilDiv(d_out.cols, kBlockThreads * V),
         .shared_bytes = sizeof(Matches)},
        {ids.As<int32_t>(), Matrix<Residual>::Of(d_out), Matrix<T>::Of(d_table),
         d_out.rows, d_out.cols, skipped_id, first_id,
         static_cast<int32_t>(first_id + d_table.rows)});
  };
  // Each of the two is FP32 or the compute type.
  const DType compute =
      d_table.dtype == DType::kF32 ? d_out.dtype : d_table.dtype;
  return WithVectors<kMostlyFp32>(
      compute, {d_out, d_table},
      [&]<typename T, int V>(Instance<T, V> instance) {
        if (d_out.dtype == DType::kF32)
          return launch(instance, Instance<float>());
        return d_table.dtype == DType::kF32
                   ? launch(Instance<float, V>(), Instance<T>())
                   : launch(instance, Instance<T>());
      });
}

template <typename T, typename Residual, int V>
cudaError_t LookUp(const EmbeddingForward& op, const Queue& queue) {
  const Cells cells{op.out.rows, op.out.cols / V};
  return Launch(
      queue, EmbeddingForwardKernel<T, Residual, V>, GridOver(cells),
      {cells, op.tokens.As<int32_t>(), op.positions.As<int32_t>(),
       Matrix<T>::Of(op.token_table), Matrix<T>::Of(op.position_table),
       Matrix<Residual>::Of(op.out)});
}

}  // namespace

cudaError_t Run(const EmbeddingForward& op, const Queue& queue) {
  const std::initializer_list<Tensor> tensors = {op.token_table,
                                                 op.position_table, op.out};
  if (op.out.dtype != DType::kF32) {
    return WithVectors<kMostlyCompute>(op.out.dtype, tensors,
                                       [&]<typename T, int V>(Instance<T, V>) {
                                         return LookUp<T, T, V>(op, queue);
                                       });
  }
  return WithVectors<kMostlyFp32>(op.token_table.dtype, tensors,
                                  [&]<typename T, int V>(Instance<T, V>) {
                                    return LookUp<T, float, V>(op, queue);
                                  });
}

cudaError_t Run(const EmbeddingBackward& op, const Queue& queue) {
  const cudaError_t error = Scatter(op.tokens, op.d_out, op.d_token_table,
                                    op.first_token, op.padding_token, queue);
  if (error != cudaSuccess) return error;
  return Scatter(op.positions, op.d_out, op.d_position_table, 0, -1, queue);
}

}  // namespace lockstep::cuda
