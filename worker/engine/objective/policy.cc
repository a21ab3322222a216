#include "worker/engine/objective/policy.h"

#include <algorithm>

#include "worker/engine/objective/classifier.h"

namespace lockstep {
namespace {

class PolicyObjective final : public Objective {
 public:
  PolicyObjective(const Workload& work, MemoryPlan& plan)
      : clip_{static_cast<float>(work.training.policy().clip_low()),
              static_cast<float>(work.training.policy().clip_high())},
        length_(work.sequence_length),
        sampler_logprobs_(plan.Add(kPart, DType::kF32, 1, plan.batch.cols)),
        advantages_(plan.Add(kPart, DType::kF32, 1, plan.batch.cols)),
        is_clipped_(plan.Add(kPart, DType::kF32, 1, plan.losses.cols)),
        sampler_kl_(plan.Add(kPart, DType::kF32, 1, plan.losses.cols)) {}

  int64_t StagingBytes() const override {
    return sampler_logprobs_.bytes() + advantages_.bytes();
  }

  // In the order of the classifier's rows, from the place of their
  // micro-batch's first token. The values of rows with no target are not read.
  void Upload(const Batch& batch, const ClassifierLayout& layout,
              const Arena& arena, std::byte* staging,
              Stream& transfer) const override {
    const int64_t tokens =
        batch.sequences * (batch.row_length > 0 ? batch.row_length : length_);
    auto* logprobs = reinterpret_cast<float*>(staging);
    float* advantages = logprobs + sampler_logprobs_.cols;
    for (const Range part : layout.micro_batches) {
      int64_t row = part.begin;
      for (int64_t i = part.begin; i < std::min(part.end, tokens); ++i) {
        if (layout.skips_untrained && batch.data.targets[i] == kNoTarget)
          continue;
        logprobs[row] = batch.sampler_logprobs[i];
        advantages[row++] = batch.advantages[i];
      }
    }
    const int64_t bytes = tokens * SizeOf(DType::kF32);
    transfer.Copy(logprobs, arena[sampler_logprobs_].data, bytes);
    transfer.Copy(advantages, arena[advantages_].data, bytes);
  }

  void Score(LayerContext& context, StepTotals* totals) const override {
    Classifier classifier(context);
    const PolicyLoss policy = LossFor(classifier, context);
    classifier.Score({.policy = policy});
    AddToTotals(classifier, policy, totals, context.stream());
  }

  void Backward(LayerContext& context, StepTotals* totals,
                const StepInputs* inputs,
                const UpdateState* state) const override {
    Classifier classifier(context);
    const PolicyLoss policy = LossFor(classifier, context);
    classifier.Backward({.inputs = inputs, .state = state, .policy = policy});
    AddToTotals(classifier, policy, totals, context.stream());
  }

  void ReportStep(const StepTotals& totals, const LossCounts& counts,
                  v1::StepMetrics& metrics) const override {
    metrics.set_clipped_fraction(totals.objective[kClipped] / counts.terms);
    metrics.set_sampler_kl(totals.objective[kSamplerKl] / counts.terms);
  }

 private:
  static constexpr MemoryPart kPart = MemoryPart::kActivations;
  enum Total : uint8_t { kClipped, kSamplerKl };

  PolicyLoss LossFor(const Classifier& classifier,
                     const LayerContext& context) const {
    const Arena& arena = context.arena();
    const Range rows{0, classifier.losses().cols};
    const Range in_batch = rows.Shifted(context.batch().place.first_token);
    return {.sampler_logprobs = arena[sampler_logprobs_].Cols(in_batch),
            .advantages = arena[advantages_].Cols(in_batch),
            .clip = clip_,
            .is_clipped = arena[is_clipped_].Cols(rows),
            .sampler_kl = arena[sampler_kl_].Cols(rows)};
  }

  static void AddToTotals(const Classifier& classifier,
                          const PolicyLoss& policy, StepTotals* totals,
                          Stream& stream) {
    stream.Run(Sum{.in = classifier.losses(), .total = &totals->loss_sum});
    stream.Run(
        Sum{.in = policy.is_clipped, .total = &totals->objective[kClipped]});
    stream.Run(
        Sum{.in = policy.sampler_kl, .total = &totals->objective[kSamplerKl]});
  }

  const PolicyLoss::Clip clip_;
  const int64_t length_;
  // For the whole batch.
  const Buffer sampler_logprobs_;
  const Buffer advantages_;
  // For a micro-batch.
  const Buffer is_clipped_;
  const Buffer sampler_kl_;
};

}  // namespace

std::unique_ptr<Objective> CreatePolicyObjective(const Workload& work,
                                                 MemoryPlan& plan) {
  return std::make_unique<PolicyObjective>(work, plan);
}

}  // namespace lockstep
