#include "worker/validation.h"

namespace lockstep {
namespace {

struct LossSums {
  void Add(const Batch& batch, const StepTotals& of_batch) {
    totals += of_batch;
    const LossCounts more = LossCounts::Of(batch);
    counts.terms += more.terms;
    counts.chosen_tokens += more.chosen_tokens;
  }

  StepTotals totals;
  LossCounts counts;
};

}  // namespace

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
  const int64_t batch_size = spec_.training().global_batch_size();
  const SequenceArrays arrays = SequenceArrays::Over(
      reinterpret_cast<int32_t*>(staging_.get()), trainer_.batch_tokens());
  const Objective& objective = trainer_.objective();
  const Workload& work = trainer_.work();
  ValidationScore score;
  LossSums all;
  int64_t first = 0;
  for (const StreamPart& part : dataset_.parts()) {
    LossSums own;
    for (int64_t i = 0; i < CeilDiv(part.size(), batch_size); ++i) {
      before_batch();
      const Range positions = Block(part.size(), batch_size, i).Shifted(first);
      ASSIGN_OR_RETURN(const Batch batch,
                       dataset_.ReadBatch(positions, work.DataRankOf(rank_),
                                          work.data_ranks(), arrays));
      ASSIGN_OR_RETURN(const StepTotals result, trainer_.Evaluate(batch));
      own.Add(batch, result);
      all.Add(batch, result);
      ASSIGN_OR_RETURN(const bool go_on, after_batch(result.stop_votes > 0));
      if (!go_on && positions.end < dataset_.size()) return std::nullopt;
    }
    first += part.size();
    if (dataset_.parts().size() == 1 || own.counts.terms == 0) continue;
    // Two sources may be the same file or dataset, read in different ways.
    std::string name = part.name;
    for (int i = 2; score.by_source.contains(name); ++i)
      name = fmt::format("{} ({})", part.name, i);
    score.by_source[name] = objective.MeanLoss(own.totals, own.counts);
  }
  if (all.counts.terms == 0) return std::nullopt;
  score.loss = objective.MeanLoss(all.totals, all.counts);
  objective.ReportValidation(all.totals, all.counts, score.of_objective);
  return score;
}

}  // namespace lockstep
