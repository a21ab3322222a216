// A warp for each token, with a value for each expert in shared memory. Lane j
// has the token's j-th pick.
#include "kernels/cuda/reduce.h"
#include "kernels/cuda/warps.h"

namespace lockstep::cuda {
namespace {

static_assert(kMaxExpertsPerToken <= kWarpSize);

template <typename T>
struct RouteArgs {
  static RouteArgs Of(const RouteTokens& op) {
    return {.logits = Matrix<float>::Of(op.logits),
            .probabilities = Matrix<float>::Of(op.probabilities),
            .weights = Matrix<float>::Of(op.weights),
            .picks = Matrix<int32_t>::Of(op.picks),
            .tokens = op.picks.rows,
            .experts = static_cast<int>(op.probabilities.cols),
            .picks_each = static_cast<int>(op.picks.cols),
            .normalize = op.normalize};
  }

  Grid grid() const { return GridOfWarps(tokens, experts * sizeof(float)); }

  Matrix<float> logits, probabilities, weights;
  Matrix<int32_t> picks;
  int64_t tokens;
  int experts;
  int picks_each;
  bool normalize;
  Matrix<T> bias = {};  // Forward only, and the rest backward only.
  Matrix<float> d_weights = {}, d_probabilities = {};
  Matrix<T> d_logits = {};
};

// Higher for the expert that is picked sooner, and never the same for two. A
// NaN counts as the highest score. The low half is the expert's complement.
__device__ __forceinline__ uint64_t RankOf(float score, int expert) {
  constexpr uint32_t kSign = 0x80000000;
  const uint32_t bits = __float_as_uint(score <= INFINITY ? score : INFINITY);
  const uint32_t ordered = score < 0 ? ~bits : bits | kSign;
  return uint64_t{ordered} << 32 | ~static_cast<uint32_t>(expert);
}

struct HigherRank {
  __device__ uint64_t operator()(uint64_t a, uint64_t b) const {
    return a > b ? a : b;
  }
};

template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads)
    RouteTokensKernel(const RouteArgs<T> a) {
  const int64_t token = ItemOfWarp();
  if (token >= a.tokens) return;
  const auto lane = static_cast<int>(threadIdx.x);
  auto* scores = SharedOfWarp<float>(a.experts);
  ForVectorsOfLane<V>(a.experts, [&](int col) {
    const Floats<V> sums = a.logits.template Read<V>(token, col) +
                           a.bias.template ReadOrZero<V>(0, col);
#pragma unroll
    for (int i = 0; i < V; ++i) scores[col + i] = sums[i];
  });
  __syncwarp();

  int pick = 0;
  uint64_t last = UINT64_MAX;
  for (int j = 0; j < a.picks_each; ++j) {
    uint64_t best = 0;
    ForVectorsOfLane<1>(a.experts, [&](int expert) {
      const uint64_t rank = RankOf(scores[expert], expert);
      if (rank < last && rank > best) best = rank;
    });
    last = ReduceLanes(best, kWarpSize, HigherRank());
    if (lane == j) pick = static_cast<int>(~static_cast<uint32_t>(last));
  }

  const float largest = scores[__shfl_sync(kWholeWarp, pick, 0)];
  const auto power = [&](int expert) {
    return Exp2((scores[expert] - largest) * kLog2E);
  };
  float total = 0;
  ForVectorsOfLane<1>(a.experts, [&](int expert) { total += power(expert); });
  total = ReduceLanes(total, kWarpSize, Plus());
  ForVectorsOfLane<V>(a.experts, [&](int col) {
    Floats<V> shares;
#pragma unroll
    for (int i = 0; i < V; ++i) shares[i] = __fdividef(power(col + i), total);
    a.probabilities.Write(token, col, shares);
  });
  const float own = lane < a.picks_each ? power(pick) : 0;
  const float picked = ReduceLanes(own, kWarpSize, Plus());
  if (lane >= a.picks_each) return;
  Store(a.picks.At(token, lane), pick);
  Store(a.weights.At(token, lane),
        __fdividef(own, a.normalize ? picked : total));
}

// Normalized weights are a softmax of the picks' scores alone, so their mean
// gradient is taken from the picks. Otherwise it is taken from every expert.
template <typename T, int V>
__global__ void __launch_bounds__(kBlockThreads)
    RouteTokensBackwardKernel(const RouteArgs<T> a) {
  const int64_t token = ItemOfWarp();
  if (token >= a.tokens) return;
  const auto lane = static_cast<int>(threadIdx.x);
  const bool has_pick = lane < a.picks_each;
  const float weight = has_pick ? Load(a.weights.At(token, lane)) : 0;
  const float d_weight = has_pick ? Load(a.d_weights.At(token, lane)) : 0;
  const float picks_mean = ReduceLanes(weight * d_weight, kWarpSize, Plus());
  auto* from_picks = SharedOfWarp<float>(a.experts);
  ForVectorsOfLane<1>(a.experts, [&](int expert) { from_picks[expert] = 0; });
  __syncwarp();
  if (has_pick) {
    from_picks[Load(a.picks.At(token, lane))] =
        weight * (d_weight - (a.normalize ? picks_mean : 0));
  }
  __syncwarp();

  float mean = 0;
  ForVectorsOfLane<V>(
      a.d_probabilities.present() ? a.experts : 0, [&](int col) {
        const Floats<V> p = a.probabilities.template Read<V>(token, col);
        const Floats<V> d_p = a.d_probabilities.template Read<V>(token, col);
#pragma unroll
        for (int i = 0; i < V; ++i) mean += p[i] * d_p[i];
      });
  mean = ReduceLanes(mean, kWarpSize, Plus()) + (a.normalize ? 0 : picks_mean);
  ForVectorsOfLane<V>(a.experts, [&](int col) {
    const Floats<V> p = a.probabilities.template Read<V>(token, col);
    Floats<V> d = a.d_probabilities.template ReadOrZero<V>(token, col);
#pragma unroll
    for (int i = 0; i < V; ++i)
      d[i] = p[i] * (d[i] - mean) + from_picks[col + i];
    a.d_logits.Write(token, col, d);
  });
}

}  // namespace

cudaError_t Run(const RouteTokens& op, const Queue& queue) {
  return WithVectors<kMostlyFp32>(
      op.bias.present() ? op.bias.dtype : DType::kF32,
      {op.logits, op.bias, op.probabilities},
      [&]<typename T, int V>(Instance<T, V>) {
        auto args = RouteArgs<T>::Of(op);
        args.bias = Matrix<T>::Of(op.bias);
        return Launch(queue, RouteTokensKernel<T, V>, args.grid(), args);
      });
}

cudaError_t Run(const RouteTokensBackward& op, const Queue& queue) {
  return WithVectors<kMostlyFp32>(
      op.d_logits.dtype,
      {op.forward.probabilities, op.d_probabilities, op.d_logits},
      [&]<typename T, int V>(Instance<T, V>) {
        auto args = RouteArgs<T>::Of(op.forward);
        args.d_weights = Matrix<float>::Of(op.d_weights);
        args.d_probabilities = Matrix<float>::Of(op.d_probabilities);
        args.d_logits = Matrix<T>::Of(op.d_logits);
        return Launch(queue, RouteTokensBackwardKernel<T, V>, args.grid(),
                      args);
      });
}

}  // namespace lockstep::cuda
