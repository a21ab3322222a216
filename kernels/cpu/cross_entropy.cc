#include <cmath>
#include <limits>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/logit_cap.h"
#include "kernels/loss_terms.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/cross_entropy.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

// `exponentials` is [V] scratch, which saves computing them twice.
HWY_INLINE void ScoreTokenOf(const CrossEntropy& op, DType dtype, int64_t token,
                             float* exponentials) {
  constexpr float kLowest = std::numeric_limits<float>::lowest();
  const int32_t target = op.targets.As<int32_t>()[token];
  const int64_t vocab_size = op.vocab_size;
  const Row logits = Row(op.logits, token).Of(dtype);
  const Row kept(exponentials);

  Floats maxima = Splat(kLowest);
  ForEachVector(vocab_size, [&](Lanes at) SIMD_LAMBDA {
    maxima = hn::Max(maxima, at.Keep(logits.Load(at), kLowest));
  });
  const float largest = MaxOf(maxima);

  // Compensated, or a confident token's long tail would be rounded away.
  Floats sums = Splat(0);
  Floats lost = Splat(0);
  ForEachVector(vocab_size, [&](Lanes at) SIMD_LAMBDA {
    const Floats below = hn::Sub(logits.Load(at), Splat(largest));
    const Floats value = at.Keep(Exp2(hn::Mul(below, Splat(kLog2E))), 0);
    kept.Store(at, value);
    const Floats next = hn::Add(sums, value);
    lost = hn::Add(lost, hn::Sub(value, hn::Sub(next, sums)));
    sums = next;
  });
  const float sum = SumOf(hn::Add(sums, lost));
  const auto target_logit =
      static_cast<float>(LoadElement(op.logits.At(token), dtype, target));
  float loss = std::log(sum) + (largest - target_logit);
  float weight = op.weights.present() ? op.weights.As<float>()[token] : 1;
  if (const PolicyLoss& policy = op.policy; policy.present()) {
    const PolicyTerm term =
        PolicyTermOf(loss, policy.sampler_logprobs.As<float>()[token],
                     policy.advantages.As<float>()[token], policy.clip);
    loss = term.loss;
    weight = term.slope;
    policy.is_clipped.As<float>()[token] = term.is_clipped;
    policy.sampler_kl.As<float>()[token] = term.sampler_kl;
  }
  op.losses.As<float>()[token] = loss;
  if (op.inputs == nullptr) return;

  exponentials[target] -= sum;
  const Floats scale = Splat(static_cast<float>(
      op.state->loss_scale / op.inputs->trained_tokens / sum * weight));
  ForEachVector(vocab_size, [&](Lanes at) SIMD_LAMBDA {
    logits.Store(at, hn::Mul(kept.Load(at), scale));
  });
}

void ScoreToken(const CrossEntropy& op, int64_t token, float* exponentials) {
  WithConstant(op.logits.dtype, [&](auto dtype) SIMD_LAMBDA {
    ScoreTokenOf(op, dtype, token, exponentials);
  });
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(ScoreToken);

namespace {

void ScoreUnderCap(CrossEntropy op, int64_t token, ScratchBuffer& buffer) {
  const int64_t size = op.vocab_size;
  float* scratch = buffer.Get<float>((op.logit_cap > 0 ? 2 : 1) * size);
  const CappedRow row(op.logits, token, size, op.logit_cap, scratch + size);
  op.logits = row.logits();
  HWY_DYNAMIC_DISPATCH(ScoreToken)(op, token, scratch);
  if (op.inputs != nullptr) row.PassGradientBack();
}

}  // namespace

void Run(const CrossEntropy& op, Context& context) {
  const int64_t tokens_per_task = CeilDiv(1 << 14, op.vocab_size);
  const int64_t tokens = op.logits.rows;
  context.ForEachTask(
      CeilDiv(tokens, tokens_per_task),
      [&](int64_t task, ThreadScratch& scratch) {
        const Range range = Block(tokens, tokens_per_task, task);
        for (int64_t i = range.begin; i < range.end; ++i) {
          const bool trained = op.targets.As<int32_t>()[i] != kIgnoredTarget;
          if (trained) {
            ScoreUnderCap(op, i, scratch.op);
          } else {
            for (const Tensor* result :
                 {&op.losses, &op.policy.is_clipped, &op.policy.sampler_kl}) {
              if (result->present()) result->As<float>()[i] = 0;
            }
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
