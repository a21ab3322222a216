#include <cmath>
#include <limits>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/logit_cap.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/distillation.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

// Compensated, or a confident token's long tail would be rounded away.
template <typename Term>
HWY_INLINE float SumOverRow(int64_t size, const Term& term) {
  Floats sums = Splat(0);
  Floats lost = Splat(0);
  ForEachVector(size, [&](Lanes at) SIMD_LAMBDA {
    const Floats value = at.Keep(term(at), 0);
    const Floats next = hn::Add(sums, value);
    lost = hn::Add(lost, hn::Sub(value, hn::Sub(next, sums)));
    sums = next;
  });
  return SumOf(hn::Add(sums, lost));
}

// A row's softmax at a temperature, as `weights` over their `sum`.
struct RowSoftmax {
  // The logarithms of the weights.
  HWY_INLINE Floats Exponents(Lanes at) const {
    return hn::Mul(hn::Sub(logits.Load(at), Splat(largest)),
                   Splat(inverse_temperature));
  }

  Row logits;
  Row weights;
  float inverse_temperature;
  float largest = 0;
  float sum = 0;
};

RowSoftmax SoftmaxOfRow(const Row& logits, int64_t size, float temperature,
                        float* scratch) {
  constexpr float kLowest = std::numeric_limits<float>::lowest();
  RowSoftmax softmax{logits, Row(scratch), 1 / temperature};
  Floats maxima = Splat(kLowest);
  ForEachVector(size, [&](Lanes at) SIMD_LAMBDA {
    maxima = hn::Max(maxima, at.Keep(logits.Load(at), kLowest));
  });
  softmax.largest = MaxOf(maxima);
  softmax.sum = SumOverRow(size, [&](Lanes at) SIMD_LAMBDA {
    const Floats weights = Exp2(hn::Mul(softmax.Exponents(at), Splat(kLog2E)));
    softmax.weights.Store(at, weights);
    return weights;
  });
  return softmax;
}

// `scratch` is [3, V].
void DistillToken(const DistillationLoss& op, int64_t token, float* scratch) {
  const int64_t vocab_size = op.vocab_size;
  const int64_t shared = op.shared_vocab_size;
  const int32_t target = op.targets.As<int32_t>()[token];
  const Row logits(op.logits, token);
  const RowSoftmax student =
      SoftmaxOfRow(logits, shared, op.temperature, scratch);
  const RowSoftmax teacher = SoftmaxOfRow(Row(op.teacher_logits, token), shared,
                                          op.temperature, scratch + vocab_size);
  float* slopes = scratch + 2 * vocab_size;
  const RowSoftmax hard = SoftmaxOfRow(logits, vocab_size, 1, slopes);

  const auto target_logit = static_cast<float>(
      LoadElement(op.logits.At(token), op.logits.dtype, target));
  op.cross_entropies.As<float>()[token] =
      std::log(hard.sum) + (hard.largest - target_logit);
  // KL(from || to) is the mean gap between their exponents, less that between
  // the logarithms of their sums.
  const RowSoftmax& from = op.reverse ? student : teacher;
  const RowSoftmax& to = op.reverse ? teacher : student;
  const auto gaps = [&](Lanes at) SIMD_LAMBDA {
    return hn::Sub(from.Exponents(at), to.Exponents(at));
  };
  const auto weighted_gaps = [&](Lanes at) SIMD_LAMBDA {
    return hn::Mul(from.weights.Load(at), gaps(at));
  };
  const float mean_gap = SumOverRow(shared, weighted_gaps) / from.sum;
  op.divergences.As<float>()[token] = mean_gap - std::log(from.sum / to.sum);
  if (op.inputs == nullptr) return;

  const auto scale =
      static_cast<float>(op.state->loss_scale / op.inputs->trained_tokens);
  slopes[target] -= hard.sum;
  const Floats hard_scale = Splat(scale * op.cross_entropy_weight / hard.sum);
  const Floats soft_scale =
      Splat(scale * op.divergence_weight / op.temperature);
  ForEachVector(shared, [&](Lanes at) SIMD_LAMBDA {
    const Floats p = hn::Mul(student.weights.Load(at), Splat(1 / student.sum));
    const Floats soft = op.reverse
                            ? hn::Mul(p, hn::Sub(gaps(at), Splat(mean_gap)))
                            : hn::Sub(p, hn::Mul(teacher.weights.Load(at),
                                                 Splat(1 / teacher.sum)));
    logits.Store(at, hn::MulAdd(soft, soft_scale,
                                hn::Mul(hard.weights.Load(at), hard_scale)));
  });
  const Row own_logits(op.logits, token, shared);
  const Row own_slopes(slopes + shared);
  ForEachVector(vocab_size - shared, [&](Lanes at) SIMD_LAMBDA {
    own_logits.Store(at, hn::Mul(own_slopes.Load(at), hard_scale));
  });
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(DistillToken);

namespace {

void DistillUnderCaps(DistillationLoss op, int64_t token,
                      ScratchBuffer& buffer) {
  const int64_t size = op.vocab_size;
  float* scratch = buffer.Get<float>(5 * size);
  const CappedRow student(op.logits, token, size, op.logit_cap,
                          scratch + 3 * size);
  const CappedRow teacher(op.teacher_logits, token, op.shared_vocab_size,
                          op.teacher_logit_cap, scratch + 4 * size);
  op.logits = student.logits();
  op.teacher_logits = teacher.logits();
  HWY_DYNAMIC_DISPATCH(DistillToken)(op, token, scratch);
  if (op.inputs != nullptr) student.PassGradientBack();
}

}  // namespace

void Run(const DistillationLoss& op, Context& context) {
  const int64_t tokens_per_task = CeilDiv(1 << 14, op.vocab_size);
  const int64_t tokens = op.logits.rows;
  context.ForEachTask(
      CeilDiv(tokens, tokens_per_task),
      [&](int64_t task, ThreadScratch& scratch) {
        const Range range = Block(tokens, tokens_per_task, task);
        for (int64_t i = range.begin; i < range.end; ++i) {
          const bool trained = op.targets.As<int32_t>()[i] != kIgnoredTarget;
          if (trained) {
            DistillUnderCaps(op, i, scratch.op);
          } else {
            op.divergences.As<float>()[i] = 0;
            op.cross_entropies.As<float>()[i] = 0;
          }
          if (op.inputs == nullptr) continue;
          ZeroOnThisThread(
              op.logits.Rows({i, i + 1})
                  .Cols({trained ? op.vocab_size : 0, op.logits.cols}));
        }
      });
}

}  // namespace lockstep::cpu
#endif
