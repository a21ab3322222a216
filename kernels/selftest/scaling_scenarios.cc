#include "kernels/selftest/scaling_scenarios.h"

#include <utility>

namespace lockstep {
namespace {

constexpr float kScenarioCap = 30;

// The last is ignored, if there are several.
Tensor TargetsUnderCap(Workbench& bench, int64_t tokens, int64_t vocab_size) {
  std::vector<double> targets(tokens);
  for (double& target : targets)
    target = static_cast<double>(bench.random().Between(0, vocab_size - 1));
  if (tokens > 1) targets.back() = kIgnoredTarget;
  return bench.Values(DType::kI32, 1, targets);
}

}  // namespace

Scenario CappedLogits(DType compute, int64_t tokens, int64_t vocab_size) {
  return [=](Workbench& bench) {
    // A capped logit near 30 is rounded by 2e-6, and so is its probability.
    bench.AllowNoise(1e-5, /*least_largest=*/1);
    for (const double deviation : {1.0, 40.0}) {
      CrossEntropy op{.logits = bench.Normal(
                          compute, tokens, RoundUp(vocab_size, 64), deviation),
                      .vocab_size = vocab_size,
                      .targets = TargetsUnderCap(bench, tokens, vocab_size),
                      .losses = bench.Output(DType::kF32, 1, tokens),
                      .logit_cap = kScenarioCap};
      bench.Run(op);
      op.losses = bench.Output(DType::kF32, 1, tokens);
      op.weights = bench.Normal(DType::kF32, 1, tokens, 0.1, 1);
      op.inputs = bench.Scalars(StepInputs{.trained_tokens = 37});
      op.state = bench.Scalars(UpdateState{.loss_scale = 64});
      bench.Run(op);
    }
  };
}

Scenario CappedDistillation(DType compute, int64_t tokens, int64_t vocab_size) {
  return [=](Workbench& bench) {
    bench.AllowNoise(2e-5, /*least_largest=*/1);
    const auto logits = [&](int64_t cols) {
      return bench.Normal(compute, tokens, RoundUp(cols, 64), 15);
    };
    const int64_t shared = vocab_size - vocab_size / 8;
    for (const auto& [cap, teacher_cap] : {std::pair{kScenarioCap, 0.0F},
                                           {0.0F, kScenarioCap},
                                           {kScenarioCap, kScenarioCap / 2}}) {
      bench.Run(DistillationLoss{
          .logits = logits(vocab_size),
          .vocab_size = vocab_size,
          .teacher_logits = logits(shared),
          .shared_vocab_size = shared,
          .targets = TargetsUnderCap(bench, tokens, vocab_size),
          .temperature = 2,
          .reverse = teacher_cap == 0,
          .cross_entropy_weight = 0.25F,
          .divergences = bench.Output(DType::kF32, 1, tokens),
          .cross_entropies = bench.Output(DType::kF32, 1, tokens),
          .inputs = bench.Scalars(StepInputs{.trained_tokens = 37}),
          .state = bench.Scalars(UpdateState{.loss_scale = 64}),
          .logit_cap = cap,
          .teacher_logit_cap = teacher_cap});
    }
  };
}

Scenario StoredFactor(DType compute, int64_t rows, int64_t cols) {
  return [=](Workbench& bench) {
    for (const DType dtype : {compute, DType::kF32}) {
      const Tensor x = bench.Normal(dtype, rows, cols);
      bench.Run(Convert{
          .in = x, .out = x, .factor = bench.Normal(compute, 1, 1, 0.1, 0.7)});
    }
    const Tensor sum = bench.Normal(DType::kF32, rows, cols);
    bench.Run(Convert{.in = bench.Normal(compute, rows, cols),
                      .out = sum,
                      .addend = sum,
                      .scale = 3,
                      .factor = bench.Normal(DType::kF32, 1, 1)});
  };
}

}  // namespace lockstep
