#include "worker/validation.h"

namespace lockstep {

absl::StatusOr<Validation> Validation::Create(const v1::JobSpec& spec, int rank,
                                              const Dataset& dataset,
                                              Trainer& trainer,
                                              Device& device) {
  ASSIGN_OR_RETURN(
      Memory staging,
      device.AllocateStaging(3 * trainer.batch_tokens() * sizeof(int32_t)));
  return Validation(spec, rank, dataset, trainer, std::move(staging));
}

absl::StatusOr<std::optional<ValidationScore>> Validation::Run(
    const std::function<void()>& before_batch, const AfterBatch& after_batch) {
  const int64_t sequences = dataset_.size();
  const int64_t batch_size = spec_.training().global_batch_size();
  const int64_t batches = CeilDiv(sequences, batch_size);
  const SequenceArrays arrays = SequenceArrays::Over(
      reinterpret_cast<int32_t*>(staging_.get()), trainer_.batch_tokens());
  double loss_sum = 0;
  double wins = 0;
  int64_t terms = 0;
  for (int64_t i = 0; i < batches; ++i) {
    before_batch();
    ASSIGN_OR_RETURN(const Batch batch,
                     dataset_.ReadBatch(Block(sequences, batch_size, i), rank_,
                                        spec_.resources().workers(), arrays));
    ASSIGN_OR_RETURN(const EvaluationResult result, trainer_.Evaluate(batch));
    loss_sum += result.loss_sum;
    wins += result.reward_wins;
    terms += batch.loss_terms();
    ASSIGN_OR_RETURN(const bool go_on, after_batch(result.stop));
    if (!go_on && i + 1 < batches) return std::nullopt;
  }
  if (terms == 0) return std::nullopt;
  ValidationScore score{loss_sum / static_cast<double>(terms)};
  if (trainer_.work().dpo_beta)
    score.reward_accuracy = wins / static_cast<double>(terms);
  return score;
}

}  // namespace lockstep
