#include "kernels/selftest/linear_attention_scenarios.h"

#include <algorithm>
#include <cmath>

#include "kernels/delta_rule_passes.h"
#include "kernels/selftest/scenarios.h"

namespace lockstep {
namespace {

Tensor PositionsWithStarts(Workbench& bench, int64_t sequences, int64_t length,
                           const std::vector<int64_t>& starts) {
  std::vector<double> positions(sequences * length);
  for (int64_t i = 0; i < std::ssize(positions); ++i) {
    const bool is_start = i % length == 0 || std::ranges::count(starts, i) > 0;
    positions[i] = is_start ? 0 : positions[i - 1] + 1;
  }
  return bench.Values(DType::kI32, 1, positions);
}

// Heads of length 1. They lean one way, as after a SiLU, so that tokens
// overwrite what others wrote.
Tensor UnitHeads(Workbench& bench, DType compute, int64_t tokens, int64_t heads,
                 int64_t size) {
  std::vector<double> values(tokens * heads * size);
  for (auto head = values.begin(); head != values.end(); head += size) {
    double squares = 0;
    for (double& value : std::span(head, size)) {
      value = 0.5 + bench.random().Normal();
      squares += value * value;
    }
    for (double& value : std::span(head, size)) value /= std::sqrt(squares);
  }
  return bench.Values(compute, tokens, values);
}

Tensor UniformGates(Workbench& bench, int64_t tokens, int64_t heads,
                    double limit) {
  std::vector<double> values(tokens * heads);
  for (double& value : values) value = limit * bench.random().Uniform();
  return bench.Values(DType::kF32, tokens, values);
}

// Aligned, even where the other tensors are not.
Tensor DeltaWorkspace(Workbench& bench, int64_t floats) {
  const Tensor all = bench.Workspace(1, floats + 3);
  const auto offset = static_cast<int64_t>(
      (0 - reinterpret_cast<uintptr_t>(all.data)) % 16 / sizeof(float));
  return all.Cols({offset, offset + floats});
}

DeltaRuleForward RandomDeltaRule(Workbench& bench, DType compute,
                                 const DeltaRuleCase& shape) {
  // Tensor Cores round the states and the chunks' matrices.
  bench.AllowNoise(compute == DType::kBF16 ? 2 * Epsilon(compute) : 2e-5);
  const int64_t tokens = shape.sequences * shape.length;
  const int64_t value_cols = shape.value_heads * shape.value_size;
  DeltaRuleForward op{
      .q = UnitHeads(bench, compute, tokens, shape.key_heads, shape.key_size),
      .k = UnitHeads(bench, compute, tokens, shape.key_heads, shape.key_size),
      .v = bench.Normal(compute, tokens, value_cols),
      .log_decay =
          UniformGates(bench, tokens, shape.value_heads, shape.least_log_decay),
      .beta = UniformGates(bench, tokens, shape.value_heads, 1),
      .positions = PositionsWithStarts(bench, shape.sequences, shape.length,
                                       shape.starts),
      .sequence_length = shape.length,
      .key_size = shape.key_size,
      .scale = 0.6F,
      .out = bench.Output(compute, tokens, value_cols)};
  op.workspace = DeltaWorkspace(bench, op.shape().ForwardWorkspace());
  return op;
}

Tensor OutputLike(Workbench& bench, const Tensor& t) {
  return bench.Output(t.dtype, t.rows, t.cols);
}
Tensor NormalLike(Workbench& bench, const Tensor& t) {
  return bench.Normal(t.dtype, t.rows, t.cols);
}

}  // namespace

Scenario DeltaRule(DType compute, const DeltaRuleCase& shape) {
  return [=](Workbench& bench) {
    const DeltaRuleForward op = RandomDeltaRule(bench, compute, shape);
    bench.Run(op);
    bench.Run(DeltaRuleBackward{
        op, NormalLike(bench, op.v), OutputLike(bench, op.q),
        OutputLike(bench, op.k), OutputLike(bench, op.v),
        OutputLike(bench, op.log_decay), OutputLike(bench, op.beta),
        DeltaWorkspace(bench, op.shape().BackwardWorkspace())});
  };
}

Scenario DeltaRuleAcrossEdge(DType compute, int64_t edge, int64_t distance) {
  DeltaRuleCase shape{1, (2 * distance + 2) * edge, 1, 1, 8, 8};
  for (int64_t i = 0; i <= 2 * distance; ++i)
    shape.starts.push_back((i + 1) * edge + i - distance);
  return DeltaRule(compute, shape);
}

Scenario DeltaRuleInPieces(DType compute, const DeltaRuleCase& shape,
                           const std::vector<int64_t>& lengths) {
  return [=](Workbench& bench) {
    const DeltaRuleForward whole = RandomDeltaRule(bench, compute, shape);
    const int64_t rows = shape.value_heads * shape.key_size;
    const Tensor state = Tensor::Dense(
        bench.Output(DType::kF32, 1, rows * shape.value_size).data, DType::kF32,
        rows, shape.value_size);
    Range tokens;
    for (const int64_t length : lengths) {
      tokens = {tokens.end, tokens.end + length};
      DeltaRuleForward op = whole;
      for (Tensor* t : {&op.q, &op.k, &op.v, &op.log_decay, &op.beta, &op.out})
        *t = t->Rows(tokens);
      op.positions = op.positions.Cols(tokens);
      op.sequence_length = length;
      op.state = state;
      bench.Run(op);
    }
  };
}

Scenario Convolution(DType compute, const ConvolutionCase& shape) {
  return [=](Workbench& bench) {
    // The gradient before the SiLU is rounded.
    bench.AllowNoise(std::max(Epsilon(compute), 1e-5));
    const ConvolutionForward op{
        .in = bench.Normal(compute, shape.tokens, shape.width),
        .weight = bench.Normal(compute, shape.width, shape.taps),
        .positions = PositionsWithStarts(bench, 1, shape.tokens, shape.starts),
        .head_size = shape.head_size,
        .out = bench.Output(compute, shape.tokens, shape.width)};
    bench.Run(op);
    for (const Tensor& d_weight :
         {bench.Normal(DType::kF32, shape.width, shape.taps), Tensor()}) {
      const Tensor d_out = bench.Workspace(shape.tokens, shape.width, compute);
      bench.Run(Convert{NormalLike(bench, op.in), d_out});
      bench.Run(
          ConvolutionBackward{op, d_out, OutputLike(bench, op.in), d_weight});
    }
    if (shape.taps == 1) return;
    ConvolutionForward piece = op;
    piece.tail = bench.Output(compute, shape.taps - 1, shape.width);
    const Tensor out = OutputLike(bench, op.out);
    for (Range tokens{0, 1}; tokens.begin < shape.tokens;
         tokens = {tokens.end, std::min(shape.tokens, 3 * tokens.end)}) {
      piece.in = op.in.Rows(tokens);
      piece.out = out.Rows(tokens);
      piece.positions = op.positions.Cols(tokens);
      bench.Run(piece);
    }
  };
}

Scenario GatesOfDeltaRule(DType compute, int64_t tokens, int64_t heads) {
  return [=](Workbench& bench) {
    bench.AllowNoise(1e-5);
    for (const DType parameters : {compute, DType::kF32}) {
      const DeltaGatesForward op{bench.Normal(compute, tokens, heads, 30),
                                 bench.Normal(compute, tokens, heads, 3),
                                 bench.Normal(parameters, 1, heads),
                                 bench.Normal(parameters, 1, heads),
                                 bench.Output(DType::kF32, tokens, heads),
                                 bench.Output(DType::kF32, tokens, heads)};
      bench.Run(op);
      bench.Run(DeltaGatesBackward{op, NormalLike(bench, op.beta),
                                   NormalLike(bench, op.beta), op.a, op.b,
                                   bench.Normal(DType::kF32, 1, heads),
                                   bench.Normal(DType::kF32, 1, heads)});
    }
  };
}

Scenario GatedValues(DType compute, int64_t tokens, int64_t width) {
  return [=](Workbench& bench) {
    bench.AllowNoise(1e-5, /*least_largest=*/1);
    for (const GateKind kind : {GateKind::kSigmoid, GateKind::kSilu}) {
      for (const int64_t gates : {width, int64_t{1}}) {
        const Tensor x = bench.Normal(compute, tokens, width);
        const Tensor gate = bench.Normal(compute, tokens, gates, 4);
        const Tensor sum = NormalLike(bench, x);
        bench.Run(GateForward{kind, x, gate, {}, OutputLike(bench, x)});
        bench.Run(GateForward{kind, x, gate, sum, sum});
        const Tensor d_out = NormalLike(bench, x);
        bench.Run(GateBackward{kind, x, gate, d_out, d_out, gate});
      }
    }
  };
}

// Three chunks reuse every buffer, and documents start within them.
Scenario DeltaRuleSelfTest(DType compute, int64_t key_size,
                           int64_t value_size) {
  return DeltaRule(compute, {1, 136, 1, 2, key_size, value_size, {20, 100}});
}

std::vector<Scenario> DeltaNetSelfTest(DType compute, int64_t key_size,
                                       int64_t value_size, int64_t taps) {
  return {DeltaRule(compute, {1, 12, 1, 2, key_size, value_size, {5}}),
          Convolution(compute, {9, 2 * key_size, taps, key_size, {5}}),
          Convolution(compute, {9, value_size, taps, 0, {5}}),
          GatesOfDeltaRule(compute, 8, 4), GatedValues(compute, 2, value_size)};
}

std::vector<Scenario> DeltaRuleWithGroupsAndDocuments(DType compute) {
  std::vector<Scenario> all = {
      DeltaRule(compute, {1, 1, 1, 1, 8, 8}),
      DeltaRule(compute, {2, 70, 2, 4, 5, 3, {1, 31, 64, 102}}),
      DeltaRule(compute, {1, 3, 1, 1, 250, 9}),
      // Summed over a chunk, these decays are far outside FP32's range.
      DeltaRule(compute, {1, 70, 1, 1, 8, 8, {}, -8}),
      Misaligned(DeltaRule(compute, {1, 9, 1, 1, 8, 16}))};
  // Only BF16 has kernels that depend on the sizes.
  if (compute != DType::kBF16) return all;
  all.push_back(DeltaRuleAcrossEdge(compute, kDeltaChunk, 1));
  all.push_back(DeltaRule(compute, {2, 66, 2, 4, 16, 24, {63, 130}}));
  all.push_back(DeltaRule(compute, {1, 130, 1, 1, 128, 128, {40}}));
  all.push_back(DeltaRule(compute, {1, 66, 1, 1, 40, 72}));
  return all;
}

std::vector<Scenario> DeltaRuleFromAState(DType compute) {
  return {DeltaRuleInPieces(compute, {1, 90, 1, 2, 16, 8, {3}}, {70, 1, 1, 18}),
          DeltaRuleInPieces(compute, {1, 9, 2, 2, 3, 5, {4}}, {3, 1, 1, 4})};
}

std::vector<Scenario> DeltaNetConvolutionAndGates(DType compute) {
  return {Convolution(compute, {70, 16, 4, 8, {1, 3, 31, 32, 65}}),
          Convolution(compute, {5, 264, 4, 0, {2}}),
          Convolution(compute, {3, 256, 2, 128}),
          Convolution(compute, {11, 15, kMaxConvolutionTaps, 5, {9}}),
          Convolution(compute, {2, 3, 1, 0}),
          Misaligned(Convolution(compute, {4, 16, 4, 8})),
          GatesOfDeltaRule(compute, 70, 3),
          GatedValues(compute, 3, 264),
          GatedValues(compute, 9, 19)};
}

}  // namespace lockstep
