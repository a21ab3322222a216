// A policy's steps on random rollouts, through the Trainer.
#pragma once

#include "base/random.h"
#include "tests/worker/tiny_job.h"
#include "worker/engine/trainer.h"

namespace lockstep {

// Its steps have 7 rollouts, but for the third, which has one.
inline constexpr int kRolloutSteps = 4;

// Its parts have up to `rows` rollouts on each worker.
inline v1::ResolvedJob AsPolicyJob(v1::ResolvedJob job, int rows) {
  v1::TrainingSpec& training = *job.mutable_spec()->mutable_training();
  training.set_objective(v1::TrainingSpec::OBJECTIVE_POLICY);
  training.mutable_policy()->set_clip_low(0.2);
  training.mutable_policy()->set_clip_high(0.28);
  training.set_global_batch_size(rows * job.spec().resources().workers());
  training.set_micro_batch_size(std::min(rows, training.micro_batch_size()));
  return job;
}

// A row's worth. The same on any layout, and with ratios around 1 for a model
// that is near uniform.
struct RandomRollout {
  RandomRollout(const v1::ResolvedJob& job, int step, int index) {
    const int64_t length = job.spec().data().sequence_length();
    const int vocab_size = job.shape().vocab_size();
    Random random(100 * step + index);
    const int64_t prompt = random.Between(1, length / 2);
    trained = random.Between(1, length / 2);
    for (int64_t i = 0; i < length; ++i) {
      const auto id = static_cast<int32_t>(random.Between(1, vocab_size - 1));
      const bool is_padding = i >= prompt + trained;
      tokens.push_back(is_padding ? 0 : id);
      positions.push_back(is_padding ? 0 : static_cast<int32_t>(i));
      targets.push_back(is_padding || i < prompt ? kNoTarget : id / 2);
      logprobs.push_back(static_cast<float>(random.Between(-50, 50)) / 100 -
                         std::log(static_cast<float>(vocab_size)));
      advantages.push_back(static_cast<float>(random.Between(-4, 4)) / 2);
    }
  }

  int64_t trained;
  std::vector<int32_t> tokens, targets, positions;
  std::vector<float> logprobs, advantages;
};

// Rollouts go to the ranks in turn, so the last part leaves some with none.
inline Batch RolloutPart(const std::vector<RandomRollout>& rollouts, Range part,
                         const Workload& work, int rank, std::byte* memory) {
  const int64_t size = work.batch_size * work.whole_length();
  auto* logprobs = reinterpret_cast<float*>(memory) + 3 * size;
  Batch batch{
      .data = SequenceArrays::Over(reinterpret_cast<int32_t*>(memory), size),
      .global_sequences = std::ssize(rollouts),
      .row_length = work.whole_length(),
      .trained_by_row = std::vector<std::vector<int64_t>>(work.data_ranks()),
      .sampler_logprobs = logprobs,
      .advantages = logprobs + size,
      .step_documents = std::ssize(rollouts)};
  for (const RandomRollout& rollout : rollouts)
    batch.trained_tokens += rollout.trained;
  for (int64_t i = part.begin; i < part.end; ++i) {
    const RandomRollout& rollout = rollouts[i];
    batch.trained_by_row[i % work.data_ranks()].push_back(rollout.trained);
    if (i % work.data_ranks() != work.DataRankOf(rank)) continue;
    const int64_t first = batch.sequences++ * work.whole_length();
    std::ranges::copy(rollout.tokens, batch.data.tokens + first);
    std::ranges::copy(rollout.targets, batch.data.targets + first);
    std::ranges::copy(rollout.positions, batch.data.positions + first);
    std::ranges::copy(rollout.logprobs, logprobs + first);
    std::ranges::copy(rollout.advantages, logprobs + size + first);
  }
  return batch;
}

// Each step's loss, gradient norm, clipped share, KL and balance loss. Unless
// `skips_untrained`, the classifier runs on every token.
inline absl::StatusOr<std::vector<double>> TrainOnRollouts(
    const v1::ResolvedJob& job, Device& device, Communicator& communicator,
    bool skips_untrained = true, int steps = kRolloutSteps) {
  ASSIGN_OR_RETURN(
      const auto trainer,
      Trainer::Create(job, device, communicator, [] { return false; }));
  RETURN_IF_ERROR(trainer->Load(RandomParameters(1), {}));
  ASSIGN_OR_RETURN(const Memory staging,
                   device.AllocateStaging(5 * trainer->batch_tokens() * 4));
  const int64_t at_once = job.spec().training().global_batch_size();
  std::vector<double> numbers;
  for (int step = 1; step <= steps; ++step) {
    const int count = step == 3 ? 1 : 7;
    std::vector<RandomRollout> rollouts;
    rollouts.reserve(count);
    for (int i = 0; i < count; ++i) rollouts.emplace_back(job, step, i);
    const auto part = [&](int64_t index) {
      Batch batch =
          RolloutPart(rollouts, Block(count, at_once, index), trainer->work(),
                      communicator.rank(), staging.get());
      if (!skips_untrained) batch.trained_by_row.clear();
      return batch;
    };
    const int64_t last = CeilDiv(count, at_once) - 1;
    for (int64_t i = 0; i < last; ++i)
      RETURN_IF_ERROR(trainer->Accumulate(part(i)));
    ASSIGN_OR_RETURN(const StepResult result, trainer->Step(part(last), 1e-3));
    numbers.insert(
        numbers.end(),
        {result.loss, result.grad_norm, result.metrics.clipped_fraction(),
         result.metrics.sampler_kl(), result.metrics.router_balance_loss()});
  }
  RETURN_IF_ERROR(trainer->exchange().Barrier());
  return numbers;
}

}  // namespace lockstep
