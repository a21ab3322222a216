// Steps on random documents with prompts, through the packer and the Trainer.
#pragma once

#include <array>

#include "base/random.h"
#include "data/batch_packer.h"
#include "tests/worker/tiny_job.h"
#include "worker/engine/trainer.h"

namespace lockstep {

// Packed, it fills a row. A pair is two documents, of up to half a row each.
inline StepSequence RandomDocuments(const v1::ResolvedJob& job, bool packed,
                                    Random& random) {
  const Workload work = WorkloadOf(job.spec());
  const int64_t longest = work.longest_document();
  std::vector<MarkedToken> tokens;
  const auto add_document = [&] {
    const int64_t size = random.Between(work.has_pairs ? 2 : 1, longest);
    const int64_t prompt = random.Between(0, size - 1);
    for (int64_t i = 0; i < size; ++i) {
      const MarkedToken trained = i >= prompt ? kTrained : 0;
      tokens.push_back(random.Between(1, job.shape().vocab_size() - 1) |
                       (i == 0 ? kStartsDocument : trained));
    }
  };
  add_document();
  if (work.has_pairs) add_document();
  while (packed && std::ssize(tokens) <= longest) add_document();
  if (packed) tokens.resize(longest + 1);
  return StepSequence::Of(std::move(tokens));
}

// Each step's loss, gradient norm and metrics, and then its batch's loss once
// more. The third step has one sequence.
inline absl::StatusOr<std::vector<double>> TrainOnDocuments(
    const v1::ResolvedJob& job, Device& device, Communicator& communicator,
    bool packed = true) {
  ASSIGN_OR_RETURN(
      const auto trainer,
      Trainer::Create(job, device, communicator, [] { return false; }));
  if (trainer->teacher() != nullptr)
    RETURN_IF_ERROR(trainer->teacher()->Load(RandomParameters(2)));
  RETURN_IF_ERROR(trainer->Load(RandomParameters(1), {}));
  const Workload& work = trainer->work();
  const int64_t room = trainer->batch_tokens();
  ASSIGN_OR_RETURN(const Memory staging, device.AllocateStaging(3 * room * 4));
  const ReferenceGaps no_gaps;
  const RowLengths shorter = work.on_gpu ? RowLengths::kFew : RowLengths::kAny;
  const PackingOptions packing{
      .row_length = work.whole_length(),
      .lengths = packed ? RowLengths::kFull : shorter,
      .reference_gaps = work.has_pairs ? &no_gaps : nullptr,
      .rank = work.DataRankOf(communicator.rank()),
      .workers = work.data_ranks()};
  Random random(7);
  std::vector<double> numbers;
  for (int step = 1; step <= 4; ++step) {
    std::vector<StepSequence> sequences(
        step == 3 ? 1 : work.training.global_batch_size());
    for (StepSequence& sequence : sequences)
      sequence = RandomDocuments(job, packed, random);
    const Batch batch = PackBatch(
        sequences, packing,
        SequenceArrays::Over(reinterpret_cast<int32_t*>(staging.get()), room));
    ASSIGN_OR_RETURN(const StepResult result, trainer->Step(batch, 2e-3));
    ASSIGN_OR_RETURN(const StepTotals scored, trainer->Evaluate(batch));
    const v1::StepMetrics& metrics = result.metrics;
    std::ranges::copy(
        std::array{
            result.loss, result.grad_norm, metrics.router_balance_loss(),
            metrics.expert_load_max(), metrics.cross_entropy(),
            metrics.reward_margin(), metrics.reward_accuracy(),
            trainer->objective().MeanLoss(scored, LossCounts::Of(batch))},
        std::back_inserter(numbers));
  }
  RETURN_IF_ERROR(trainer->exchange().Barrier());
  return numbers;
}

}  // namespace lockstep
