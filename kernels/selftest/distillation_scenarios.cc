#include "kernels/selftest/distillation_scenarios.h"

#include <algorithm>
#include <cmath>

#include "kernels/selftest/scenarios.h"

namespace lockstep {

Scenario Distillation(DType compute, const DistillationCase& test) {
  return [=](Workbench& bench) {
    const int64_t shared = std::min(test.vocab_size, test.teacher_vocab_size);
    std::vector<double> targets(test.tokens);
    for (int64_t i = 0; i < test.tokens; ++i) {
      targets[i] = static_cast<double>(
          i % 6 == 2 ? kIgnoredTarget
                     : bench.random().Between(0, test.vocab_size - 1));
    }
    const auto logits = [&](int64_t vocab_size, double mean) {
      return bench.Normal(compute, test.tokens, RoundUp(vocab_size, 64), 4,
                          mean);
    };
    DistillationLoss op{
        .logits = logits(test.vocab_size, -100),
        .vocab_size = test.vocab_size,
        .teacher_logits = logits(test.teacher_vocab_size, 30),
        .shared_vocab_size = shared,
        .targets = bench.Values(DType::kI32, 1, targets),
        .temperature = test.temperature,
        .reverse = test.reverse,
        .divergence_weight = 1.5F,
        .cross_entropy_weight = 0.25F,
        .divergences = bench.Output(DType::kF32, 1, test.tokens),
        .cross_entropies = bench.Output(DType::kF32, 1, test.tokens)};
    if (test.gradient) {
      op.inputs = bench.Scalars(StepInputs{.trained_tokens = 37});
      op.state = bench.Scalars(UpdateState{.loss_scale = 1024});
    }
    // The reverse gradient is a difference of two sums of that size.
    bench.AllowNoise(1e-5, /*least_largest=*/1);
    bench.Run(op);
  };
}

std::vector<Scenario> DistillationBothWaysAcrossVocabularies(DType compute) {
  std::vector<Scenario> all;
  for (const bool reverse : {false, true}) {
    all.push_back(Misaligned(Distillation(compute, {7, 61, 61, 1, reverse})));
    for (DistillationCase test : {DistillationCase{9, 2, 2, 0.5},
                                  {40, 101, 259, 2},
                                  {7, 259, 101, 0.7F},
                                  {7, 259, 261, 3, false, /*gradient=*/false},
                                  {1, 50'304, 50'257, 1}}) {
      test.reverse = reverse;
      all.push_back(Distillation(compute, test));
    }
  }
  // A teacher that overflows must not pass for one that agrees.
  all.emplace_back([=](Workbench& bench) {
    bench.Run(DistillationLoss{
        .logits = bench.Values(compute, 1, {1, 3, 2}),
        .vocab_size = 3,
        .teacher_logits = bench.Values(compute, 1, {1, NAN, 2}),
        .shared_vocab_size = 3,
        .targets = bench.Values(DType::kI32, 1, {0}),
        .divergences = bench.Normal(DType::kF32, 1, 1),
        .cross_entropies = bench.Output(DType::kF32, 1, 1)});
  });
  return all;
}

}  // namespace lockstep
