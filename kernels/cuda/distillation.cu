// A block for each token, which reads its two rows three times: for their
// maxima, for their sums, and to write the gradient. Two rows do not fit in
// shared memory, and 14 bytes a logit are little beside the four matmuls around
// them, which take thousands of operations for each.
#include <cfloat>

#include "kernels/cuda/launch.h"
#include "kernels/cuda/logit_cap.h"
#include "kernels/cuda/reduce.h"

namespace lockstep::cuda {
namespace {

constexpr int kMaxDistillationThreads = 512;

template <typename T>
struct DistillationArgs {
  Matrix<T> logits;
  Matrix<T> teacher_logits;
  int vectors;  // In a row of the student's, with its padding.
  int vocab_size;
  int shared_vocab_size;
  const int32_t* targets;
  float inverse_temperature;
  bool reverse;
  float divergence_weight;
  float cross_entropy_weight;
  float* divergences;
  float* cross_entropies;
  const StepInputs* inputs;
  const UpdateState* state;
  LogitCap cap;
  LogitCap teacher_cap;
};

// One vector of both rows.
template <int V>
struct LogitPairs {
  Floats<V> student;
  Floats<V> teacher;
};

template <int V, typename T>
__device__ __forceinline__ LogitPairs<V> ReadPairs(const DistillationArgs<T>& a,
                                                   int64_t row, int first) {
  return {
      a.cap.Apply(a.logits.template Read<V>(row, first)),
      first < a.shared_vocab_size
          ? a.teacher_cap.Apply(a.teacher_logits.template Read<V>(row, first))
          : Floats<V>{}};
}

// A number for each of a token's three softmaxes. `hard` is the student's over
// its whole vocabulary, at temperature 1.
struct BySoftmax {
  float student;
  float teacher;
  float hard;
};

__device__ __forceinline__ float WeightOf(float exponent) {
  return Exp2(exponent * kLog2E);
}

template <typename T, int V>
__global__ void __launch_bounds__(kMaxDistillationThreads)
    DistillationLossKernel(const DistillationArgs<T> a) {
  const int64_t row = blockIdx.x;
  const auto thread = static_cast<int>(threadIdx.x);
  const auto threads = static_cast<int>(blockDim.x);
  const int32_t target = Load(a.targets + row);
  if (target == kIgnoredTarget) {
    if (thread == 0) {
      Store(a.divergences + row, 0.0F);
      Store(a.cross_entropies + row, 0.0F);
    }
    for (int v = thread; v < a.vectors && a.inputs != nullptr; v += threads)
      a.logits.Write(row, v * V, Floats<V>{});
    return;
  }

  BySoftmax largest{-FLT_MAX, -FLT_MAX, -FLT_MAX};
#pragma unroll 4
  for (int v = thread; v < a.vectors; v += threads) {
    const LogitPairs<V> x = ReadPairs<V>(a, row, v * V);
#pragma unroll
    for (int i = 0; i < V; ++i) {
      if (v * V + i < a.vocab_size)
        largest.hard = fmaxf(largest.hard, x.student[i]);
      if (v * V + i >= a.shared_vocab_size) continue;
      largest.student = fmaxf(largest.student, x.student[i]);
      largest.teacher = fmaxf(largest.teacher, x.teacher[i]);
    }
  }
  largest = {ReduceAcrossX(largest.student, Larger()),
             ReduceAcrossX(largest.teacher, Larger()),
             ReduceAcrossX(largest.hard, Larger())};
  const auto exponents_of = [&](const LogitPairs<V>& x, int i) {
    return BySoftmax{(x.student[i] - largest.student) * a.inverse_temperature,
                     (x.teacher[i] - largest.teacher) * a.inverse_temperature,
                     x.student[i] - largest.hard};
  };

  // KL(from || to) is the mean gap between their exponents, less that between
  // the logarithms of their sums.
  BySoftmax sums{0, 0, 0};
  float gaps = 0;
#pragma unroll 2
  for (int v = thread; v < a.vectors; v += threads) {
    const LogitPairs<V> x = ReadPairs<V>(a, row, v * V);
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const BySoftmax exponents = exponents_of(x, i);
      if (v * V + i < a.vocab_size) sums.hard += WeightOf(exponents.hard);
      if (v * V + i >= a.shared_vocab_size) continue;
      const float student = WeightOf(exponents.student);
      const float teacher = WeightOf(exponents.teacher);
      sums.student += student;
      sums.teacher += teacher;
      gaps += (a.reverse ? student : -teacher) *
              (exponents.student - exponents.teacher);
    }
  }
  sums = {ReduceAcrossX(sums.student, Plus()),
          ReduceAcrossX(sums.teacher, Plus()),
          ReduceAcrossX(sums.hard, Plus())};
  const float from = a.reverse ? sums.student : sums.teacher;
  const float to = a.reverse ? sums.teacher : sums.student;
  const float mean_gap = ReduceAcrossX(gaps, Plus()) / from;
  // By the thread that will overwrite the target's logit.
  if (thread == target / V % threads) {
    const float logit = a.cap.Apply(a.logits.template Read<1>(row, target))[0];
    Store(a.cross_entropies + row, logf(sums.hard) + (largest.hard - logit));
    Store(a.divergences + row, mean_gap - logf(from / to));
  }
  if (a.inputs == nullptr) return;

  const float scale = static_cast<float>(Load(&a.state->loss_scale)) /
                      static_cast<float>(Load(&a.inputs->trained_tokens));
  const float hard_scale = scale * a.cross_entropy_weight;
  const float soft_scale = scale * a.divergence_weight * a.inverse_temperature;
  const BySoftmax per_weight{1 / sums.student, 1 / sums.teacher, 1 / sums.hard};
  for (int v = thread; v < a.vectors; v += threads) {
    const LogitPairs<V> x = ReadPairs<V>(a, row, v * V);
    Floats<V> slopes{};
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const BySoftmax exponents = exponents_of(x, i);
      if (v * V + i < a.vocab_size)
        slopes[i] = hard_scale * (WeightOf(exponents.hard) * per_weight.hard -
                                  (v * V + i == target ? 1.0F : 0.0F));
      if (v * V + i >= a.shared_vocab_size) continue;
      const float p = WeightOf(exponents.student) * per_weight.student;
      slopes[i] +=
          soft_scale *
          (a.reverse ? p * (exponents.student - exponents.teacher - mean_gap)
                     : p - WeightOf(exponents.teacher) * per_weight.teacher);
    }
    a.logits.Write(row, v * V, a.cap.PassBack(slopes, x.student));
  }
}

}  // namespace

cudaError_t Run(const DistillationLoss& op, const Queue& queue) {
  return WithVectors<kMostlyCompute>(
      op.logits.dtype, {op.logits, op.teacher_logits},
      [&]<typename T, int V>(Instance<T, V>) {
        const auto vectors = static_cast<int>(op.logits.cols / V);
        const auto threads = static_cast<int>(std::min<int64_t>(
            kMaxDistillationThreads, RoundUp(CeilDiv(vectors, 4), kWarpSize)));
        return Launch(
            queue, DistillationLossKernel<T, V>,
            {.blocks = op.logits.rows,
             .threads = threads,
             .shared_bytes = kReductionBytes},
            {Matrix<T>::Of(op.logits), Matrix<T>::Of(op.teacher_logits),
             vectors, static_cast<int>(op.vocab_size),
             static_cast<int>(op.shared_vocab_size), op.targets.As<int32_t>(),
             1 / op.temperature, op.reverse, op.divergence_weight,
             op.cross_entropy_weight, op.divergences.As<float>(),
             op.cross_entropies.As<float>(), op.inputs, op.state,
             LogitCap::Of(op.logit_cap), LogitCap::Of(op.teacher_logit_cap)});
      });
}

}  // namespace lockstep::cuda
