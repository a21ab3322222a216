#include "worker/engine/objective/distillation.h"

#include <algorithm>

#include "worker/engine/objective/classifier.h"

namespace lockstep {
namespace {

// Its totals' loss_sum is that of the divergences.
class DistillationObjective final : public Objective {
 public:
  using Settings = v1::TrainingSpec::Distill;

  explicit DistillationObjective(const Settings& settings)
      : temperature_(settings.temperature()),
        reverse_(settings.divergence() == Settings::DIVERGENCE_REVERSE_KL),
        // T² keeps the gradient's size the same at any temperature.
        divergence_weight_(settings.weight() * temperature_ * temperature_),
        cross_entropy_weight_(1 - settings.weight()) {}

  void Score(LayerContext& context, StepTotals* totals) const override {
    Distill(context, totals, {});
  }

  void Backward(LayerContext& context, StepTotals* totals,
                const StepInputs* inputs,
                const UpdateState* state) const override {
    Distill(context, totals, {.inputs = inputs, .state = state});
  }

  double MeanLoss(const StepTotals& totals,
                  const LossCounts& counts) const override {
    return (divergence_weight_ * totals.loss_sum +
            cross_entropy_weight_ * totals.objective[kCrossEntropies]) /
           counts.terms;
  }

  void ReportStep(const StepTotals& totals, const LossCounts& counts,
                  v1::StepMetrics& metrics) const override {
    metrics.set_teacher_divergence(totals.loss_sum / counts.terms);
    metrics.set_cross_entropy(totals.objective[kCrossEntropies] / counts.terms);
  }

  void ReportValidation(const StepTotals& totals, const LossCounts& counts,
                        v1::StepMetrics& metrics) const override {
    metrics.set_validation_teacher_divergence(totals.loss_sum / counts.terms);
    metrics.set_validation_cross_entropy(totals.objective[kCrossEntropies] /
                                         counts.terms);
  }

 private:
  static constexpr size_t kCrossEntropies = 0;

  // Takes the gradient too, if `loss` asks for it.
  void Distill(LayerContext& context, StepTotals* totals,
               DistillationLoss loss) const {
    LayerContext& of_teacher = *context.teacher();
    Classifier teacher(of_teacher);
    Classifier student(context, teacher.chunk_rows());
    loss.vocab_size = context.model().embedding.spec.vocab_size;
    loss.shared_vocab_size = std::min<int64_t>(
        loss.vocab_size, of_teacher.model().embedding.spec.vocab_size);
    loss.logit_cap = context.model().architecture.head.logit_cap;
    loss.teacher_logit_cap = of_teacher.model().architecture.head.logit_cap;
    loss.temperature = static_cast<float>(temperature_);
    loss.reverse = reverse_;
    loss.divergence_weight = static_cast<float>(divergence_weight_);
    loss.cross_entropy_weight = static_cast<float>(cross_entropy_weight_);
    const auto of_chunk = [&](Range chunk, const Tensor& logits) {
      loss.logits = logits;
      loss.teacher_logits = teacher.Logits(chunk);
      loss.targets = student.targets().Cols(chunk);
      loss.divergences = teacher.losses().Cols(chunk);
      loss.cross_entropies = student.losses().Cols(chunk);
      context.stream().Run(loss);
    };
    if (loss.inputs != nullptr) {
      student.BackwardWith(of_chunk);
    } else {
      student.ScoreWith(of_chunk);
    }
    context.stream().Run(
        Sum{.in = teacher.losses(), .total = &totals->loss_sum});
    context.stream().Run(Sum{.in = student.losses(),
                             .total = &totals->objective[kCrossEntropies]});
  }

  const double temperature_;
  const bool reverse_;
  const double divergence_weight_;
  const double cross_entropy_weight_;
};

}  // namespace

std::unique_ptr<Objective> CreateDistillationObjective(const Workload& work) {
  return std::make_unique<DistillationObjective>(work.training.distill());
}

}  // namespace lockstep
