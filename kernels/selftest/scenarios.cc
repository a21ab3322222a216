#include "kernels/selftest/scenarios.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/nf4.h"

namespace lockstep {
namespace {

constexpr DType kFp32 = DType::kF32;

Tensor RandomIndexes(Workbench& bench, int64_t count, int64_t low,
                     int64_t high) {
  std::vector<double> values(count);
  for (double& value : values)
    value = static_cast<double>(bench.random().Between(low, high));
  return bench.Values(DType::kI32, 1, values);
}

// Adds random values, and whatever else `op` lacks after its queries and keys.
void AttendBothWays(Workbench& bench, AttentionForward op,
                    bool has_sinks = false, int64_t workspace_cols = 0) {
  const DType compute = op.q.dtype;
  const int64_t tokens = op.q.rows;
  op.v = bench.Normal(compute, tokens, op.k.cols);
  op.out = bench.Output(compute, tokens, op.q.cols);
  op.log_sum_exp = bench.Output(kFp32, tokens, op.q.cols / op.head_size);
  bench.Run(op);
  if (has_sinks)
    bench.Run(ApplySinks{bench.Normal(op.q.dtype, 1, op.log_sum_exp.cols),
                         op.out, op.log_sum_exp});
  bench.Run(AttentionBackward{
      op, bench.Normal(compute, tokens, op.q.cols),
      bench.Output(compute, tokens, op.q.cols),
      bench.Output(compute, tokens, op.k.cols),
      bench.Output(compute, tokens, op.k.cols),
      bench.Workspace(tokens,
                      workspace_cols > 0 ? workspace_cols : 2 * op.q.cols)});
}

}  // namespace

Scenario Conversion(DType compute, int64_t rows, int64_t cols, double deviation,
                    double mean) {
  return [=](Workbench& bench) {
    bench.Run(Zero{bench.Normal(compute, rows, cols)});
    const Tensor narrow = bench.Output(compute, rows, cols);
    bench.Run(
        Convert{bench.Normal(kFp32, rows, cols, deviation, mean), narrow});
    // Compared as FP32, so a wrong last bit of the narrow value shows.
    bench.Run(Convert{narrow, bench.Output(kFp32, rows, cols)});
  };
}

Scenario Product(DType compute, const ProductShape& shape) {
  return [=](Workbench& bench) {
    using Ending = ProductShape::Ending;
    const auto [m, n, k, transpose_a, transpose_b, ending, noise] = shape;
    MatMul op{.a = transpose_a ? bench.Normal(compute, k, m)
                               : bench.Normal(compute, m, k),
              .b = transpose_b ? bench.Normal(compute, n, k)
                               : bench.Normal(compute, k, n),
              .transpose_a = transpose_a,
              .transpose_b = transpose_b,
              .accumulate = ending == Ending::kAccumulate ||
                            ending == Ending::kAccumulateInCompute,
              .scale = ending == Ending::kScaled ? 0.3F : 1};
    if (ending == Ending::kBias) op.bias = bench.Normal(compute, 1, n);
    op.out =
        op.accumulate
            ? bench.Normal(ending == Ending::kAccumulate ? kFp32 : compute, m,
                           n)
            : bench.Output(ending == Ending::kFp32 ? kFp32 : compute, m, n);
    // cuBLASLt may round a split matmul before it adds to it.
    const bool adds = op.bias.present() || op.accumulate;
    bench.AllowNoise(adds ? std::max(noise, Epsilon(op.out.dtype) / 2) : noise);
    bench.Run(op);
  };
}

Scenario MatMulEpilogues(DType compute, int64_t tokens, int64_t inputs,
                         int64_t outputs, double noise) {
  return [=](Workbench& bench) {
    using Epilogue = MatMul::Epilogue;
    // The reference rounds between the matmul and the rest, and a GPU's tanh is
    // good to 11 bits.
    bench.AllowNoise(std::max({Epsilon(compute), 1e-3, noise}));
    const Tensor x = bench.Normal(compute, tokens, inputs);
    const Tensor weight =
        bench.Normal(compute, outputs, inputs, 1 / std::sqrt(inputs));
    const Tensor dy = bench.Normal(compute, tokens, outputs);
    bench.Run(MatMul{.a = x,
                     .b = weight,
                     .transpose_b = true,
                     .bias = bench.Normal(compute, 1, outputs),
                     .out = bench.Output(compute, tokens, outputs),
                     .epilogue = Epilogue::kGelu,
                     .aux = bench.Output(compute, tokens, outputs)});
    bench.Run(MatMul{.a = dy,
                     .b = weight,
                     .out = bench.Output(compute, tokens, inputs),
                     .epilogue = Epilogue::kGeluGradient,
                     .aux = x});
    for (const DType gradients : {kFp32, compute}) {
      bench.Run(MatMul{.a = dy,
                       .b = x,
                       .transpose_a = true,
                       .out = bench.Normal(gradients, outputs, inputs),
                       .accumulate = true,
                       .epilogue = Epilogue::kBiasGradient,
                       .aux = bench.Normal(kFp32, 1, outputs)});
    }
  };
}

Scenario NarrowResidual(DType compute, NormKind kind, int64_t tokens,
                        int64_t width) {
  return [=](Workbench& bench) {
    constexpr int64_t kInputs = 8;
    constexpr int64_t kVocabSize = 7;
    const bool layer = kind == NormKind::kLayerNorm;
    const auto stream = [&] { return bench.Normal(compute, tokens, width); };
    // A bias that cuBLASLt cannot take is added to the stream first.
    bench.AllowNoise(Epsilon(compute) / 2 + 2e-6);
    const Tensor ids = RandomIndexes(bench, tokens, 0, kVocabSize - 1);
    bench.Run(EmbeddingForward{ids,
                               ids,
                               bench.Normal(compute, kVocabSize, width),
                               {},
                               bench.Output(compute, tokens, width)});
    bench.Run(EmbeddingBackward{ids, ids, stream(),
                                bench.Normal(kFp32, kVocabSize, width)});
    bench.Run(
        EmbeddingBackward{.tokens = ids,
                          .positions = ids,
                          .d_out = stream(),
                          .d_token_table = bench.Normal(compute, 1, width),
                          .first_token = 2});
    bench.Run(MatMul{.a = bench.Normal(compute, tokens, kInputs),
                     .b = bench.Normal(compute, width, kInputs),
                     .transpose_b = true,
                     .bias = layer ? bench.Normal(compute, 1, width) : Tensor(),
                     .out = bench.Output(compute, tokens, width),
                     .addend = stream()});
    const NormForward op{.kind = kind,
                         .epsilon = 1e-3,
                         .x = stream(),
                         .weight = bench.Normal(compute, 1, width),
                         .out = bench.Output(compute, tokens, width),
                         .stats = bench.Output(kFp32, tokens, 2)};
    bench.Run(op);
    bench.Run(NormBackward{.kind = kind,
                           .x = op.x,
                           .weight = op.weight,
                           .stats = op.stats,
                           .d_out = stream(),
                           .d_x = stream(),
                           .d_weight = bench.Normal(kFp32, 1, width),
                           .accumulate = true});
  };
}

Scenario RowGather(DType compute, int64_t rows, int64_t cols) {
  return [=](Workbench& bench) {
    bench.AllowNoDifference();
    bench.Run(GatherRows{bench.Normal(compute, 5, cols),
                         RandomIndexes(bench, rows, -1, 4),
                         bench.Output(compute, rows, cols)});
  };
}

Scenario RotatedHeadNorm(DType compute, int64_t tokens, int64_t head_size) {
  return [=](Workbench& bench) {
    const int64_t cols = 3 * head_size;
    // The reference rounds between the two.
    bench.AllowNoise(Epsilon(compute) + 2e-6);
    const NormForward op{.epsilon = 1e-6,
                         .x = bench.Normal(compute, tokens, cols),
                         .weight = bench.Normal(compute, 1, head_size),
                         .out = bench.Output(compute, tokens, cols),
                         .stats = bench.Output(kFp32, tokens, 6),
                         .positions = RandomIndexes(bench, tokens, 0, 8),
                         .rope_table = bench.Normal(kFp32, 9, head_size),
                         .weight_offset = 1};
    const Tensor gradient = bench.Normal(compute, tokens, cols);
    bench.Run(op);
    bench.Run(NormBackward{.x = op.x,
                           .weight = op.weight,
                           .stats = op.stats,
                           .d_out = gradient,
                           .d_x = gradient,
                           .d_weight = bench.Normal(kFp32, 1, head_size),
                           .positions = op.positions,
                           .rope_table = op.rope_table,
                           .weight_offset = 1});
  };
}

Scenario RowSum(DType compute, int64_t rows, int64_t cols) {
  return [=](Workbench& bench) {
    bench.Run(AddRows{bench.Normal(compute, rows, cols),
                      bench.Normal(kFp32, 1, cols)});
  };
}

Scenario NarrowGradients(DType compute, int64_t tokens, int64_t width) {
  return [=](Workbench& bench) {
    const Tensor row = bench.Normal(compute, 1, tokens * width);
    bench.Run(AddRows{row, bench.Normal(compute, 1, row.cols)});
    bench.Run(Sum{row, true, bench.Scalars(5.0)});
    // In order, since a GPU rounds a row whenever it turns to another.
    std::vector<double> ids(tokens);
    for (int64_t i = 0; i < tokens; ++i) ids[i] = std::floor(std::sqrt(i));
    const Tensor sorted = bench.Values(DType::kI32, 1, ids);
    const auto rows = static_cast<int64_t>(ids.back()) + 1;
    bench.Run(EmbeddingBackward{sorted, sorted,
                                bench.Normal(kFp32, tokens, width),
                                bench.Normal(compute, rows, width),
                                bench.Normal(compute, rows, width)});
  };
}

Scenario Dequantization(DType compute, int64_t rows, int64_t cols) {
  return [=](Workbench& bench) {
    std::vector<double> packed(CeilDiv(rows * cols, 2));
    for (double& pair : packed)
      pair = static_cast<double>(bench.random().Between(0, 255));
    bench.Run(DequantizeNf4{
        bench.Values(DType::kU8, 1, packed),
        bench.Normal(kFp32, 1, CeilDiv(rows * cols, kNf4Block), 0.2, 1),
        bench.Output(compute, rows, cols)});
  };
}

Scenario FrozenLayers(DType compute, NormKind kind, int64_t tokens,
                      int64_t width) {
  return [=](Workbench& bench) {
    bench.Run(NormBackward{.kind = kind,
                           .x = bench.Normal(kFp32, tokens, width),
                           .weight = bench.Normal(compute, 1, width),
                           .stats = bench.Normal(kFp32, tokens, 2, 0.1, 1),
                           .d_out = bench.Normal(compute, tokens, width),
                           .d_residual = bench.Normal(kFp32, tokens, width),
                           .d_x = bench.Output(compute, tokens, width),
                           .d_bias = kind == NormKind::kLayerNorm
                                         ? bench.Normal(kFp32, 1, width)
                                         : Tensor()});
    const Tensor ids = RandomIndexes(bench, tokens, 0, 6);
    bench.Run(EmbeddingBackward{.tokens = ids,
                                .positions = ids,
                                .d_out = bench.Normal(kFp32, tokens, width),
                                .d_token_table = bench.Normal(kFp32, 3, width),
                                .padding_token = 3,
                                .first_token = 2});
  };
}

Scenario Embedding(DType compute, int64_t tokens, int64_t width,
                   bool learned_positions) {
  return [=](Workbench& bench) {
    const int64_t vocab_size = std::max<int64_t>(11, tokens / 10);
    const Tensor ids = RandomIndexes(bench, tokens, 0, vocab_size - 1);
    const Tensor positions = RandomIndexes(bench, tokens, 0, 6);
    const auto positions_table = [&](DType dtype) {
      return learned_positions ? bench.Normal(dtype, 7, width) : Tensor();
    };
    bench.Run(EmbeddingForward{
        ids, positions, bench.Normal(compute, vocab_size, width),
        positions_table(compute), bench.Output(kFp32, tokens, width)});
    bench.Run(
        EmbeddingBackward{ids, positions, bench.Normal(kFp32, tokens, width),
                          bench.Normal(kFp32, vocab_size, width),
                          positions_table(kFp32), learned_positions ? -1 : 4});
  };
}

Scenario ResidualNorm(DType compute, NormKind kind, int64_t tokens,
                      int64_t width) {
  return [=](Workbench& bench) {
    const bool layer = kind == NormKind::kLayerNorm;
    const NormForward op{
        .kind = kind,
        .epsilon = 1e-3,
        .x = bench.Normal(kFp32, tokens, width, 2, 5),
        .addend = bench.Normal(compute, tokens, width),
        .sum = bench.Output(kFp32, tokens, width),
        .weight = bench.Normal(compute, 1, width),
        .bias = layer ? bench.Normal(compute, 1, width) : Tensor(),
        .out = bench.Output(compute, tokens, width),
        .stats = bench.Output(kFp32, tokens, 2)};
    bench.Run(op);
    bench.Run(NormBackward{
        .kind = kind,
        .x = op.sum,
        .weight = op.weight,
        .stats = op.stats,
        .d_out = bench.Normal(compute, tokens, width),
        .d_residual = bench.Normal(kFp32, tokens, width),
        .d_x = bench.Output(compute, tokens, width),
        .d_weight = bench.Normal(kFp32, 1, width),
        .d_bias = layer ? bench.Normal(kFp32, 1, width) : Tensor()});
  };
}

Scenario HeadNorm(DType compute, int64_t tokens, int64_t head_size) {
  return [=](Workbench& bench) {
    const int64_t cols = 3 * head_size;
    const NormForward op{.epsilon = 1e-6,
                         .x = bench.Normal(compute, tokens, cols),
                         .weight = bench.Normal(compute, 1, head_size),
                         .out = bench.Output(compute, tokens, cols),
                         .stats = bench.Output(kFp32, tokens, 6)};
    const Tensor gradient = bench.Normal(compute, tokens, cols);
    bench.Run(op);
    bench.Run(NormBackward{.x = op.x,
                           .weight = op.weight,
                           .stats = op.stats,
                           .d_out = gradient,
                           .d_x = gradient,
                           .d_weight = bench.Normal(kFp32, 1, head_size)});
  };
}

Scenario Nonlinearity(DType compute, Activation kind, int64_t tokens,
                      int64_t width, double deviation) {
  return [=](Workbench& bench) {
    const Tensor in = bench.Normal(
        compute, tokens, IsGated(kind) ? 2 * width : width, deviation);
    bench.Run(
        ActivationForward{kind, in, bench.Output(compute, tokens, width)});
    const Tensor d_out = bench.Normal(compute, tokens, width);
    bench.Run(ActivationBackward{kind, in, d_out, in,
                                 tokens % 2 == 0 ? d_out : Tensor()});
  };
}

Scenario ScaledAddition(DType compute, int64_t rows, int64_t cols) {
  return [=](Workbench& bench) {
    const Tensor branch = bench.Normal(compute, rows, cols);
    for (const DType stream : {kFp32, compute}) {
      const Tensor sum = bench.Normal(stream, rows, cols);
      bench.Run(
          Convert{.in = branch, .out = sum, .addend = sum, .scale = 0.22F});
    }
    bench.Run(Convert{.in = branch, .out = branch, .scale = 12});
  };
}

Scenario OffsetNorm(DType compute, int64_t tokens, int64_t width) {
  return [=](Workbench& bench) {
    const NormForward op{.epsilon = 1e-6,
                         .x = bench.Normal(compute, tokens, width),
                         .weight = bench.Normal(compute, 1, width),
                         .out = bench.Output(compute, tokens, width),
                         .stats = bench.Output(kFp32, tokens, 2),
                         .weight_offset = 1};
    bench.Run(op);
    bench.Run(NormBackward{.x = op.x,
                           .weight = op.weight,
                           .stats = op.stats,
                           .d_out = bench.Normal(compute, tokens, width),
                           .d_x = bench.Output(compute, tokens, width),
                           .d_weight = bench.Normal(kFp32, 1, width),
                           .weight_offset = 1});
  };
}

Scenario Rotation(DType compute, int64_t tokens, int64_t head_size,
                  bool inverse, int64_t unrotated) {
  return [=](Workbench& bench) {
    bench.Run(Rope{bench.Normal(compute, tokens, 3 * head_size),
                   RandomIndexes(bench, tokens, 0, 8),
                   bench.Normal(kFp32, 9, head_size - unrotated), inverse,
                   unrotated});
  };
}

Scenario Attention(DType compute, const AttentionCase& shape) {
  return [=](Workbench& bench) {
    const int64_t tokens = shape.sequences * shape.length;
    std::vector<double> positions(tokens);
    for (int64_t i = 0; i < tokens; ++i) {
      const bool starts =
          i % shape.length == 0 ||
          bench.random().Uniform() < shape.chance_of_new_document;
      positions[i] = starts ? 0 : positions[i - 1] + 1;
    }
    // Weights may be rounded to the operands' type for their products, and
    // backward reads the rounded output. Larger scores also lose more to FP32.
    // A few tokens' gradients can all be small by cancellation.
    bench.AllowNoise((2 * Epsilon(compute) + 3e-6) * shape.deviation,
                     /*least_largest=*/1);
    AttendBothWays(
        bench,
        {.q = bench.Normal(compute, tokens, shape.heads * shape.head_size,
                           shape.deviation),
         .k = bench.Normal(compute, tokens, shape.key_heads * shape.head_size),
         .positions = bench.Values(DType::kI32, 1, positions),
         .sequence_length = shape.length,
         .head_size = shape.head_size,
         .window = shape.window,
         .scale = shape.scale > 0 ? shape.scale
                                  : UsualAttentionScale(shape.head_size)},
        shape.has_sinks, shape.workspace_cols);
  };
}

// Key j is a unit vector in column j % period, and a query points at four keys.
Scenario AttentionAtEdges(DType compute, const AttentionEdges& shape) {
  return [=](Workbench& bench) {
    const auto& [tokens, head_size, window, starts] = shape;
    // No tile is a multiple of it, and few other keys share a column.
    const int64_t period = std::min<int64_t>(61, head_size);
    std::vector<double> positions(tokens);
    std::vector<double> q(tokens * head_size);
    std::vector<double> k(tokens * head_size);
    for (int64_t i = 0, start = 0; i < tokens; ++i) {
      if (std::ranges::count(starts, i) > 0) start = i;
      positions[i] = static_cast<double>(i - start);
      const int64_t first =
          window > 0 ? std::max(start, i - window + 1) : start;
      k[i * head_size + i % period] = 1;
      for (const int64_t key : {first - 1, first, i, i + 1})
        q[i * head_size + (key + period) % period] = 1;
    }
    // A first key's gradient gathers the roundings of its whole document.
    bench.AllowNoise(4 * (Epsilon(compute) + 3e-6));
    AttendBothWays(bench, {.q = bench.Values(compute, tokens, q),
                           .k = bench.Values(compute, tokens, k),
                           .positions = bench.Values(DType::kI32, 1, positions),
                           .sequence_length = tokens,
                           .head_size = head_size,
                           .window = window,
                           .scale = 6});
  };
}

Scenario DocumentsAcrossEdge(DType compute, int64_t head_size, int64_t edge,
                             int64_t distance) {
  AttentionEdges shape{.tokens = edge - distance, .head_size = head_size};
  for (int64_t i = -distance; i <= distance; ++i) {
    shape.starts.push_back(shape.tokens);
    shape.tokens += 2 * edge + 1;
  }
  return AttentionAtEdges(compute, shape);
}

Scenario Preferences(DType compute, PreferenceLoss::Kind kind, int64_t pairs,
                     int64_t longest_answer) {
  return [=](Workbench& bench) {
    std::vector<double> bounds;
    int64_t end = 1;
    for (int64_t i = 0; i < 3 * pairs; ++i) {
      if (i % 3 > 0) end += bench.random().Between(0, longest_answer);
      bounds.push_back(static_cast<double>(end));
    }
    const int64_t tokens = end + 1;
    std::vector<double> losses(tokens);
    for (double& loss : losses)
      loss = static_cast<double>(bench.random().Between(1, 4096)) / 1024;
    std::vector<double> inputs;
    for (int64_t i = 0; i < 3 * pairs; i += 3) {
      inputs.insert(
          inputs.end(),
          {static_cast<double>(bench.random().Between(-6000, 6000)) / 97,
           std::max(1.0, bounds[i + 1] - bounds[i]),
           std::max(1.0, bounds[i + 2] - bounds[i + 1]),
           i % 2 == 0 ? 0.03 : 0});
    }
    const PreferenceLoss op{
        .token_losses = bench.Values(kFp32, 1, losses),
        .bounds = bench.Values(DType::kI32, pairs, bounds),
        .inputs = bench.Values(kFp32, pairs, inputs),
        .formula = {kind, 0.2F,
                    kind == PreferenceLoss::Kind::kSimpo ? 0.5F : 0},
        .scores = bench.Output(kFp32, PreferenceLoss::kScoreCount, pairs),
        .token_weights = bench.Normal(kFp32, 1, tokens, 0.1)};
    bench.Run(op);
    bench.Run(
        CrossEntropy{.logits = bench.Normal(compute, tokens, 64),
                     .vocab_size = 61,
                     .targets = RandomIndexes(bench, tokens, 0, 60),
                     .losses = bench.Output(kFp32, 1, tokens),
                     .inputs = bench.Scalars(StepInputs{.trained_tokens = 3}),
                     .state = bench.Scalars(UpdateState{.loss_scale = 64}),
                     .weights = op.token_weights});
  };
}

Scenario PolicyGradient(DType compute, int64_t tokens, int64_t vocab_size,
                        bool gradient) {
  return [=](Workbench& bench) {
    // The target's probability is near 1 / vocab_size, so these ratios lie
    // below, between and above the bounds, and far from both.
    constexpr std::array kRatios = {0.4, 1.0, 2.5};
    constexpr std::array kAdvantages = {1.5, -0.75, 0.0, -2.0};
    std::vector<double> targets(tokens);
    std::vector<double> logprobs(tokens);
    std::vector<double> advantages(tokens);
    for (int64_t i = 0; i < tokens; ++i) {
      targets[i] = static_cast<double>(
          i % 13 == 12 ? kIgnoredTarget
                       : bench.random().Between(0, vocab_size - 1));
      logprobs[i] = -std::log(kRatios[i % 3] * static_cast<double>(vocab_size));
      advantages[i] = kAdvantages[i % 4];
    }
    CrossEntropy op{
        .logits = bench.Normal(compute, tokens, RoundUp(vocab_size, 64), 0.03),
        .vocab_size = vocab_size,
        .targets = bench.Values(DType::kI32, 1, targets),
        .losses = bench.Output(kFp32, 1, tokens),
        .policy = {.sampler_logprobs = bench.Values(kFp32, 1, logprobs),
                   .advantages = bench.Values(kFp32, 1, advantages),
                   .clip = {0.2F, 0.28F},
                   .is_clipped = bench.Output(kFp32, 1, tokens),
                   .sampler_kl = bench.Output(kFp32, 1, tokens)}};
    if (gradient) {
      op.inputs = bench.Scalars(StepInputs{.trained_tokens = 37});
      op.state = bench.Scalars(UpdateState{.loss_scale = 1024});
    }
    // A cross-entropy's rounding is its ratio's relative error.
    bench.AllowNoise(1e-5);
    bench.Run(op);
  };
}

Scenario Classifier(DType compute, int64_t tokens, int64_t vocab_size,
                    bool gradient) {
  return [=](Workbench& bench) {
    std::vector<double> targets(tokens);
    for (int64_t i = 0; i < tokens; ++i) {
      targets[i] = static_cast<double>(
          i % 6 == 2 ? kIgnoredTarget
                     : bench.random().Between(0, vocab_size - 1));
    }
    CrossEntropy op{.logits = bench.Normal(compute, tokens,
                                           RoundUp(vocab_size, 64), 4, -100),
                    .vocab_size = vocab_size,
                    .targets = bench.Values(DType::kI32, 1, targets),
                    .losses = bench.Output(kFp32, 1, tokens)};
    if (gradient) {
      op.inputs = bench.Scalars(StepInputs{.trained_tokens = 37});
      op.state = bench.Scalars(UpdateState{.loss_scale = 1024});
    }
    bench.Run(op);
  };
}

Scenario Sums(int64_t count) {
  return [=](Workbench& bench) {
    const Tensor in = bench.Normal(kFp32, 1, count, 1, 2);
    bench.Run(Sum{in, false, bench.Scalars(5.0)});
    bench.Run(Sum{in, true, bench.Scalars(5.0)});
  };
}

Scenario Updates(DType compute, int64_t count, int64_t growth_steps) {
  return [=](Workbench& bench) {
    const Tensor master = bench.Normal(kFp32, 1, count);
    AdamW op{
        .master = master,
        .moment1 = bench.Normal(kFp32, 1, count),
        .moment2 = bench.Normal(kFp32, 1, count, 0.1, 1),
        .weights = compute == kFp32 ? master : bench.Normal(compute, 1, count),
        .beta1 = 0.9,
        .beta2 = 0.95,
        .epsilon = 1e-3,
        .weight_decay = 0.1,
        .inputs = bench.Scalars(StepInputs{.learning_rate = 0.05})};
    UpdateState* state = bench.Scalars(UpdateState{.loss_scale = 8});
    op.state = state;
    for (const double squares :
         {4.0, 1e4, double{INFINITY}, 9.0, double{NAN}, 1.0, 400.0, 0.0}) {
      op.gradients = bench.Normal(kFp32, 1, count, 8);
      bench.Run(PlanUpdate{bench.Scalars(squares),
                           growth_steps == 0 ? 0.0 : 1.0, op.beta1, op.beta2,
                           growth_steps, state});
      bench.Run(op);
    }
  };
}

Scenario CompactUpdates(int64_t count) {
  return [=](Workbench& bench) {
    constexpr DType kType = DType::kBF16;
    const auto update = [&](AdamW op, double rate, double gradient,
                            double moment1) {
      op.gradients = bench.Normal(kType, 1, count, gradient);
      op.weights = op.master = bench.Normal(kType, 1, count);
      op.moment1 = bench.Normal(kType, 1, count, moment1);
      op.moment2 = bench.Normal(kType, 1, count, 0.1, 1);
      op.epsilon = 1e-3;
      op.inputs = bench.Scalars(StepInputs{.learning_rate = rate});
      op.state =
          bench.Scalars(UpdateState{.updates = bench.random().Between(1, 1000),
                                    .gradient_factor = 0.5,
                                    .moment1_correction = 0.25,
                                    .moment2_correction = 0.125});
      op.noise_seed = bench.random().Bits();
      op.first_element = bench.random().Between(0, int64_t{1} << 33);
      bench.Run(op);
      return op;
    };
    update({.beta1 = 0.9, .beta2 = 0.95, .weight_decay = 0.1}, 0.05, 8, 1);
    constexpr double kShrink = 0x1p-10;
    const AdamW exact{
        .beta1 = 1 - kShrink, .beta2 = 1 - kShrink, .weight_decay = 1};
    for (const AdamW& op :
         {update(exact, kShrink, 0, 0), update(exact, 0, 0, 1)}) {
      // Compared as FP32, so a wrong last bit shows.
      for (const Tensor& stored : {op.master, op.moment1, op.moment2})
        bench.Run(Convert{stored, bench.Output(kFp32, 1, count)});
    }
  };
}

Scenario Misaligned(Scenario scenario) {
  return [scenario = std::move(scenario)](Workbench& bench) {
    bench.Misalign();
    scenario(bench);
  };
}

}  // namespace lockstep
