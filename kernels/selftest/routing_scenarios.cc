#include "kernels/selftest/routing_scenarios.h"

#include <array>
#include <cmath>
#include <numeric>

namespace lockstep {
namespace {

// Moves a random `count` of the values to the front, in a random order.
void ShuffleFront(std::vector<double>& values, int64_t count, Random& random) {
  for (int64_t i = 0; i < count; ++i)
    std::swap(values[i], values[random.Between(i, std::ssize(values) - 1)]);
}

std::vector<double> Shuffled(int64_t count, Random& random) {
  std::vector<double> values(count);
  std::iota(values.begin(), values.end(), 0);
  ShuffleFront(values, count, random);
  return values;
}

Tensor RandomPicks(Workbench& bench, const RoutingShape& shape, int64_t used) {
  std::vector<double> experts = Shuffled(shape.experts, bench.random());
  experts.resize(used);
  std::vector<double> picks;
  for (int64_t token = 0; token < shape.tokens; ++token) {
    ShuffleFront(experts, shape.picks, bench.random());
    picks.insert(picks.end(), experts.begin(), experts.begin() + shape.picks);
  }
  return bench.Values(DType::kI32, shape.tokens, picks);
}

// No right index is negative, so one that is not written shows.
Tensor IndexOutput(Workbench& bench, int64_t rows, int64_t cols) {
  return bench.Values(DType::kI32, rows, std::vector<double>(rows * cols, -1));
}

RouteTokens RouteOf(Workbench& bench, const Tensor& logits, int64_t picks) {
  return {.logits = logits,
          .probabilities = bench.Output(DType::kF32, logits.rows, logits.cols),
          .picks = IndexOutput(bench, logits.rows, picks),
          .weights = bench.Output(DType::kF32, logits.rows, picks)};
}

}  // namespace

Scenario Routing(DType compute, const RoutingShape& shape) {
  return [=](Workbench& bench) {
    const auto [tokens, experts, picks] = shape;
    bench.AllowNoise(4e-6, /*least_largest=*/1);
    for (const bool normalize : {false, true}) {
      RouteTokens op =
          RouteOf(bench, bench.Normal(DType::kF32, tokens, experts, 2), picks);
      op.normalize = normalize;
      if (normalize) {
        op.bias = bench.Normal(compute, 1, experts);
        op.probabilities = op.logits;
      }
      bench.Run(op);
      op.logits = op.bias = {};
      for (const bool balances : {false, true}) {
        bench.Run(RouteTokensBackward{
            op, bench.Normal(DType::kF32, tokens, picks),
            balances ? bench.Normal(DType::kF32, tokens, experts) : Tensor(),
            bench.Output(compute, tokens, experts)});
      }
    }
  };
}

Scenario RoutingOfOddScores(DType compute, int64_t experts, int64_t picks) {
  return [=](Workbench& bench) {
    constexpr double kInfinity = INFINITY;
    // A token's scores are drawn from one of these.
    constexpr auto kKinds = std::to_array<std::array<double, 3>>(
        {{0, 0, -0.0},
         {1, 2, 3},
         {-300, 100, 300},
         {-kInfinity, -kInfinity, 1},
         {-kInfinity, -kInfinity, -kInfinity},
         {kInfinity, 1, 2},
         {NAN, -kInfinity, 2},
         {NAN, NAN, NAN}});
    constexpr int64_t kTokens = 3 * kKinds.size();
    std::vector<double> scores(kTokens * experts);
    for (int64_t i = 0; i < std::ssize(scores); ++i)
      scores[i] = kKinds[i / experts / 3][bench.random().Between(0, 2)];
    RouteTokens op =
        RouteOf(bench, bench.Values(DType::kF32, kTokens, scores), picks);
    op.bias = bench.Normal(compute, 1, experts, 0, 0.5);
    op.normalize = true;
    bench.Run(op);
  };
}

Scenario PickScaling(DType compute, const RoutingShape& shape) {
  return [=](Workbench& bench) {
    const auto values = [&] {
      return bench.Normal(DType::kF32, shape.tokens, shape.picks);
    };
    bench.AllowNoise(4e-6, /*least_largest=*/1);
    const ScalePicks op{RandomPicks(bench, shape, shape.experts), values(),
                        bench.Normal(compute, 1, shape.experts),
                        bench.Output(DType::kF32, shape.tokens, shape.picks)};
    bench.Run(op);
    bench.Run(ScalePicksBackward{op, values(), {}});
    bench.Run(ScalePicksBackward{op, values(),
                                 bench.Normal(DType::kF32, 1, shape.experts)});
  };
}

Scenario Sorting(const RoutingShape& shape, int64_t used) {
  return [=](Workbench& bench) {
    bench.AllowNoDifference();
    bench.Run(SortPicks{RandomPicks(bench, shape, used),
                        IndexOutput(bench, 1, shape.experts),
                        IndexOutput(bench, shape.tokens, shape.picks),
                        IndexOutput(bench, 1, shape.tokens * shape.picks)});
  };
}

Scenario Combining(DType compute, int64_t tokens, int64_t picks,
                   int64_t width) {
  return [=](Workbench& bench) {
    bench.AllowNoise(4e-6, /*least_largest=*/1);
    const Tensor in = bench.Normal(compute, tokens * picks, width);
    const Tensor rows =
        bench.Values(DType::kI32, tokens, Shuffled(in.rows, bench.random()));
    const Tensor weights = bench.Normal(DType::kF32, tokens, picks);
    const Tensor sum = bench.Normal(compute, tokens, width);
    bench.Run(CombineExperts{in, rows, weights, sum, sum});
    bench.Run(
        CombineExperts{in, rows, {}, {}, bench.Output(compute, tokens, width)});
    const Tensor d_out = bench.Normal(compute, tokens, width);
    for (const Tensor& d_in : {bench.Output(compute, in.rows, width), in}) {
      bench.Run(
          CombineExpertsBackward{in, rows, weights, d_out, d_in,
                                 bench.Output(DType::kF32, tokens, picks)});
    }
  };
}

Scenario Balancing(const std::vector<int64_t>& document_lengths,
                   int64_t experts, int64_t picks) {
  return [=](Workbench& bench) {
    constexpr int64_t kLayers = 2;
    std::vector<double> positions;
    std::vector<double> targets;
    for (const int64_t length : document_lengths) {
      for (int64_t i = 0; i < std::max<int64_t>(length, 1); ++i) {
        positions.push_back(static_cast<double>(i));
        // A longer document's ends have no target, and are not padding.
        const bool trained = length == 1 || (i > 0 && i + 1 < length);
        targets.push_back(trained ? 3 : kIgnoredTarget);
      }
    }
    const int64_t tokens = std::ssize(positions);
    const auto zeros = [&] {
      return bench.Normal(DType::kF32, tokens, experts, 0);
    };
    BalanceLoss loss{.positions = bench.Values(DType::kI32, 1, positions),
                     .targets = bench.Values(DType::kI32, 1, targets),
                     .pick_counts = zeros(),
                     .probability_sums = zeros(),
                     .layers = kLayers,
                     .losses = bench.Output(DType::kF32, 1, tokens)};
    const Tensor loads =
        bench.Values(DType::kF64, 1, Shuffled(experts, bench.random()));
    for (int64_t layer = 0; layer < kLayers; ++layer) {
      bench.Run(TallyRouting{
          bench.Normal(DType::kF32, tokens, experts, 0.1, 0.5),
          RandomPicks(bench, {tokens, experts, picks}, experts - layer),
          loss.positions, loss.targets, loss.pick_counts, loss.probability_sums,
          loads});
    }
    bench.Run(loss);
    loss.coefficient = 0.3F;
    loss.state = bench.Scalars(UpdateState{.loss_scale = 8});
    for (const double documents : {0.0, 5.0}) {
      loss.documents = bench.Scalars(documents);
      loss.losses = bench.Output(DType::kF32, 1, tokens);
      loss.d_probabilities = documents == 0
                                 ? bench.Output(DType::kF32, tokens, experts)
                                 : loss.pick_counts;
      bench.Run(loss);
    }
  };
}

}  // namespace lockstep
