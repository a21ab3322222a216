// What the backward passes on mma.sync share. Both kernels of each rebuild the
// weights P from the saved log-sum-exp, and find the scores' gradient as
// P ∘ (d_out · vᵀ - delta).
#pragma once

#include "kernels/cuda/attention/flash_tiles.h"
#include "kernels/cuda/attention/key_parts.h"

namespace lockstep::cuda {

// What the keys' kernel needs of a query, in one chunk. Zeros, with a zero
// query and gradient, add nothing.
struct alignas(16) SoftmaxStats {
  float log2_sum_exp;
  float delta;  // d_out · out
  int first_key;
  int unused;
};

template <typename T>
__device__ SoftmaxStats* StatsOf(const AttentionGradientArgs<T>& a, int head,
                                 int query) {
  return reinterpret_cast<SoftmaxStats*>(a.stats) + int64_t{head} * a.tokens +
         query;
}

template <typename T>
struct FlashGradientArgs : AttentionGradientArgs<T> {
  Schedule query_schedule;
  Schedule key_schedule;
};

// The queries that stream past a tile of keys at a time. In its fragments rows
// are keys, and columns queries.
template <typename T, int kQueries, int D>
struct FlashQueryStage {
  template <int kThreads = kFlashThreads>
  __device__ __forceinline__ void Fetch(const AttentionGradientArgs<T>& a,
                                        int head, int first) {
    q.template Fetch<kThreads>(Head<T>(a, a.q, head), first);
    d_out.template Fetch<kThreads>(Head<T>(a, a.d_out, head), first);
    const auto row = static_cast<int>(threadIdx.x);
    const bool valid = first + row < a.tokens;
    if (row < kQueries)
      CopyAsync(&stats[row], StatsOf(a, head, valid ? first + row : 0), valid);
  }

  // Turns the scores of the keys from `first` and the queries from `query` into
  // weights.
  __device__ __forceinline__ void Weigh(Fragment<16, kQueries>& scores,
                                        int first, int query,
                                        float log2_scale) const {
    scores.ForEach([&](int r, int c, float& score) {
      const SoftmaxStats& own = stats[scores.Col(c)];
      const int key = first + scores.Row(r);
      const bool seen = key >= own.first_key && key <= query + scores.Col(c);
      score = Exp2(seen ? score * log2_scale - own.log2_sum_exp : -INFINITY);
    });
  }

  // Turns the weights' gradient into the scores'.
  __device__ __forceinline__ void Differentiate(
      Fragment<16, kQueries>& gradient, Fragment<16, kQueries>& weights) const {
    gradient.ForEach([&](int r, int c, float& value) {
      value = weights(r, c) * (value - stats[weights.Col(c)].delta);
    });
  }

  Tile<T, kQueries, D> q;
  Tile<T, kQueries, D> d_out;
  SoftmaxStats stats[kQueries];
};

template <typename T>
struct GradientKernel {
  void (*function)(FlashGradientArgs<T>);
  AttentionTiling tiling;
  int64_t shared_bytes;
  int blocks_per_piece = 1;
};

// Queues a whole backward pass. `done_tokens` is as for RunFlash.
template <typename T>
cudaError_t RunGradientKernels(const AttentionBackward& op, const Queue& queue,
                               int threads, const GradientKernel<T>& of_queries,
                               const GradientKernel<T>& of_keys,
                               const int32_t* done_tokens = nullptr) {
  FlashGradientArgs<T> args{AttentionGradientArgs<T>::Of(op),
                            {op, of_queries.tiling, queue},
                            {op, of_keys.tiling, queue}};
  args.done_tokens = done_tokens;
  args.stats = args.key_schedule.StatsMemory(op, queue);
  const auto launch = [&](const GradientKernel<T>& kernel,
                          const Schedule& schedule) {
    return Launch(
        queue, kernel.function,
        {.blocks = int64_t{schedule.most_pieces()} * kernel.blocks_per_piece,
         .threads = threads,
         .shared_bytes = kernel.shared_bytes},
        args);
  };
  if (const cudaError_t error = PlanSchedules(
          op.forward, queue, args.query_schedule, args.key_schedule))
    return error;
  if (const cudaError_t error = launch(of_queries, args.query_schedule))
    return error;
  if (const cudaError_t error = launch(of_keys, args.key_schedule))
    return error;
  return AddKeyParts(op, args.key_schedule, queue, done_tokens);
}

}  // namespace lockstep::cuda
