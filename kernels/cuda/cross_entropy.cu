// A block for each token. The first pass finds the row's softmax denominator,
// and keeps the row in shared memory; the second turns it into its gradient.
// Only what shared memory cannot hold is read again, while still in L2: nothing
// of GPT-2's vocabulary in BF16 on an A100, and a quarter of Qwen's on an H100.
#include <cfloat>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/logit_cap.h"
#include "kernels/cuda/reduce.h"
#include "kernels/loss_terms.h"

namespace lockstep::cuda {
namespace {

constexpr int kMaxClassifierThreads = 1024;
constexpr int kLoadsAtOnce = 4;

// PolicyLoss's tensors, which are null without one.
struct PolicyArgs {
  const float* sampler_logprobs;
  const float* advantages;
  PolicyLoss::Clip clip;
  float* is_clipped;
  float* sampler_kl;
};

template <typename T>
struct CrossEntropyArgs {
  Matrix<T> logits;
  int vectors;       // In a row, with its padding.
  int kept_vectors;  // The first so many.
  int vocab_size;
  const int32_t* targets;
  float* losses;
  const StepInputs* inputs;
  const UpdateState* state;
  const float* weights;
  PolicyArgs policy;
  LogitCap cap;
};

// Padding becomes -infinity, whose probability is 0.
template <int V>
__device__ __forceinline__ Floats<V> WithoutPadding(Floats<V> logits,
                                                    int vector,
                                                    int vocab_size) {
  if ((vector + 1) * V > vocab_size) {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      if (vector * V + i >= vocab_size) logits[i] = -INFINITY;
    }
  }
  return logits;
}

// The sum of exp(logit - largest) over the logits added so far.
struct Denominator {
  template <int V>
  __device__ void Add(const Floats<V>& logits) {
    float raised = largest;
#pragma unroll
    for (int i = 0; i < V; ++i) raised = fmaxf(raised, logits[i]);
    Rebase(raised);
#pragma unroll
    for (int i = 0; i < V; ++i) sum += Weigh(logits[i]);
  }
  __device__ void Rebase(float raised) {
    sum *= Exp2((largest - raised) * kLog2E);
    largest = raised;
  }
  __device__ float Weigh(float logit) const {
    return Exp2((logit - largest) * kLog2E);
  }

  float largest = -FLT_MAX;
  float sum = 0;
};

__device__ __forceinline__ void StoreTerm(const PolicyArgs& policy, int64_t row,
                                          const PolicyTerm& term) {
  Store(policy.is_clipped + row, term.is_clipped);
  Store(policy.sampler_kl + row, term.sampler_kl);
}

template <typename T, int V>
__global__ void __launch_bounds__(kMaxClassifierThreads, 1)
    CrossEntropyKernel(const CrossEntropyArgs<T> a) {
  const int64_t row = blockIdx.x;
  const auto thread = static_cast<int>(threadIdx.x);
  const auto threads = static_cast<int>(blockDim.x);
  const int32_t target = Load(a.targets + row);
  const bool has_policy = a.policy.advantages != nullptr;
  if (target == kIgnoredTarget) {
    if (thread == 0) Store(a.losses + row, 0.0F);
    if (thread == 0 && has_policy) StoreTerm(a.policy, row, {});
    for (int v = thread; v < a.vectors && a.inputs != nullptr; v += threads)
      a.logits.Write(row, v * V, Floats<V>{});
    return;
  }

  // A thread reads back only what it kept itself, so this needs no barrier.
  auto* kept =
      reinterpret_cast<Stored<T, V>*>(SharedMemory() + kReductionBytes);
  Denominator total;
  for (int first = thread; first < a.vectors; first += kLoadsAtOnce * threads) {
    Stored<T, V> stored[kLoadsAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      const int v = first + i * threads;
      if (v < a.vectors)
        stored[i] = a.logits.template ReadStored<V>(row, v * V);
    }
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      const int v = first + i * threads;
      if (v < a.kept_vectors) kept[v] = stored[i];
      if (v < a.vectors)
        total.Add(
            WithoutPadding(a.cap.Apply(Widen(stored[i])), v, a.vocab_size));
    }
  }
  total.Rebase(ReduceAcrossX(total.largest, Larger()));
  total.sum = ReduceAcrossX(total.sum, Plus());
  // The thread that will overwrite the target's logit reads it.
  const bool has_target = thread == target / V % threads;
  float loss = 0;
  if (has_target) {
    const float logit = a.cap.Apply(a.logits.template Read<1>(row, target))[0];
    loss = logf(total.sum) + (total.largest - logit);
  }
  float weight = a.weights != nullptr ? Load(a.weights + row) : 1;
  if (has_policy) {
    // The others add zeros, so all get its loss.
    const PolicyTerm term = PolicyTermOf(
        ReduceAcrossX(loss, Plus()), Load(a.policy.sampler_logprobs + row),
        Load(a.policy.advantages + row), a.policy.clip);
    if (has_target) StoreTerm(a.policy, row, term);
    loss = term.loss;
    weight = term.slope;
  }
  if (has_target) Store(a.losses + row, loss);
  if (a.inputs == nullptr) return;

  const float scale = static_cast<float>(Load(&a.state->loss_scale)) /
                      static_cast<float>(Load(&a.inputs->trained_tokens)) *
                      weight;
  const float per_weight = scale / total.sum;
  // Backwards, so that what must be read again is the most recently read.
  const int own_vectors = (a.vectors - thread + threads - 1) / threads;
  for (int v = thread + (own_vectors - 1) * threads; v >= 0; v -= threads) {
    const Floats<V> logits = WithoutPadding(
        a.cap.Apply(Widen(v < a.kept_vectors
                              ? kept[v]
                              : a.logits.template ReadStored<V>(row, v * V))),
        v, a.vocab_size);
    Floats<V> slopes;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      slopes[i] = total.Weigh(logits[i]) * per_weight -
                  (v * V + i == target ? scale : 0);
    }
    a.logits.Write(row, v * V, a.cap.PassBack(slopes, logits));
  }
}

}  // namespace

cudaError_t Run(const CrossEntropy& op, const Queue& queue) {
  const PolicyLoss& policy = op.policy;
  return WithVectors<kMostlyCompute>(
      op.logits.dtype, {op.logits}, [&]<typename T, int V>(Instance<T, V>) {
        constexpr int kVectorBytes = sizeof(Stored<T, V>);
        const auto vectors = static_cast<int>(op.logits.cols / V);
        const int room =
            (queue.max_shared_bytes - kReductionBytes) / kVectorBytes;
        const int kept = op.inputs != nullptr ? std::min(vectors, room) : 0;
        const auto threads = static_cast<int>(std::min<int64_t>(
            kMaxClassifierThreads,
            RoundUp(CeilDiv(vectors, kLoadsAtOnce), kWarpSize)));
        return Launch(
            queue, CrossEntropyKernel<T, V>,
            {.blocks = op.logits.rows,
             .threads = threads,
             .shared_bytes = kReductionBytes + kept * kVectorBytes},
            {Matrix<T>::Of(op.logits),
             vectors,
             kept,
             static_cast<int>(op.vocab_size),
             op.targets.As<int32_t>(),
             op.losses.As<float>(),
             op.inputs,
             op.state,
             op.weights.As<float>(),
             {policy.sampler_logprobs.As<float>(),
              policy.advantages.As<float>(), policy.clip,
              policy.is_clipped.As<float>(), policy.sampler_kl.As<float>()},
             LogitCap::Of(op.logit_cap)});
      });
}

}  // namespace lockstep::cuda
