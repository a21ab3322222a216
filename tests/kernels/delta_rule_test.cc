// What the conformance suite leaves out of the DeltaNet's ops: whether the
// reference is right, and inputs that are long or many.
#include <algorithm>
#include <cmath>

#include "kernels/cpu/cpu_device.h"
#include "kernels/delta_rule_passes.h"
#include "kernels/reference/reference_device.h"
#include "kernels/selftest/linear_attention_scenarios.h"
#include "tests/support/device_tensors.h"

namespace lockstep {
namespace {

// A layer's ops in FP64, from its projections to its gated result.
class ReferenceDeltaNet {
 public:
  static constexpr int64_t kTokens = 7, kHeads = 4, kKey = 3, kValue = 2;
  static constexpr Range kQ{0, 2 * kKey}, kK{kQ.end, 2 * kQ.end};

  struct Input {
    Tensor value;
    Tensor gradient;
  };

  explicit ReferenceDeltaNet(const std::vector<int>& positions)
      : positions_(tensors_.Fill(tensors_.New(DType::kI32, 1, kTokens),
                                 [&](int64_t i) { return positions[i]; })) {}

  // The loss is the dot product of the result with `d_out_`.
  double Loss(Range tokens = {0, kTokens}) {
    const auto own = [&](const Tensor& t) { return t.Rows(tokens); };
    const Tensor positions = positions_.Cols(tokens);
    convolution_ = {own(keys_.value), weight_.value, positions, kKey,
                    own(Like(keys_.value))};
    gates_ = {own(a_.value),  own(b_.value),       a_log_.value,
              dt_bias_.value, own(Like(a_.value)), own(Like(a_.value))};
    rule_ = {.q = convolution_.out.Cols(kQ),
             .k = convolution_.out.Cols(kK),
             .v = own(v_.value),
             .log_decay = gates_.log_decay,
             .beta = gates_.beta,
             .positions = positions,
             .sequence_length = tokens.size(),
             .key_size = kKey,
             .scale = 0.6F,
             .out = own(Like(v_.value)),
             .workspace = workspace_};
    const Tensor out = own(Like(v_.value));
    Run({convolution_, gates_, rule_,
         GateForward{GateKind::kSilu, rule_.out, own(z_.value), {}, out}});
    const std::vector<double> values = tensors_.Read(out);
    double loss = 0;
    for (int64_t i = 0; i < out.size(); ++i)
      loss += values[i] * own(d_out_).As<double>()[i];
    return loss;
  }

  std::vector<Input> Differentiate() {
    Loss();
    const Tensor d_rule = Like(d_out_);
    const Tensor d_keys = Like(keys_.value);
    const Tensor d_log_decay = Like(a_.value);
    const Tensor d_beta = Like(a_.value);
    Run({GateBackward{GateKind::kSilu, rule_.out, z_.value, d_out_, d_rule,
                      z_.gradient},
         DeltaRuleBackward{rule_, d_rule, d_keys.Cols(kQ), d_keys.Cols(kK),
                           v_.gradient, d_log_decay, d_beta, workspace_},
         DeltaGatesBackward{gates_, d_log_decay, d_beta, a_.gradient,
                            b_.gradient, a_log_.gradient, dt_bias_.gradient},
         ConvolutionBackward{convolution_, d_keys, keys_.gradient,
                             weight_.gradient}});
    return {keys_, weight_, v_, z_, a_, b_, a_log_, dt_bias_};
  }

 private:
  void Run(const std::vector<Op>& ops) {
    for (const Op& op : ops) tensors_.stream().Run(op);
  }
  Tensor Like(const Tensor& t) { return tensors_.New(t.dtype, t.rows, t.cols); }
  Input NewInput(int64_t rows, int64_t cols) {
    const Tensor value =
        tensors_.Fill(tensors_.New(DType::kF64, rows, cols),
                      [&](int64_t /*index*/) { return random_.Normal(); });
    return {value, Like(value)};
  }

  std::unique_ptr<Device> device_ = CreateReferenceDevice();
  DeviceTensors tensors_{*device_};
  Random random_{1};
  Tensor positions_;
  Input keys_ = NewInput(kTokens, kK.end);
  Input weight_ = NewInput(kK.end, 4);
  Input v_ = NewInput(kTokens, int64_t{kHeads} * kValue);
  Input z_ = NewInput(kTokens, v_.value.cols);
  Input a_ = NewInput(kTokens, kHeads);
  Input b_ = NewInput(kTokens, kHeads);
  Input a_log_ = NewInput(1, kHeads);
  Input dt_bias_ = NewInput(1, kHeads);
  Tensor d_out_ = NewInput(kTokens, v_.value.cols).value;
  Tensor workspace_ = tensors_.New(DType::kF32, 1, 1 << 15);
  ConvolutionForward convolution_;
  DeltaGatesForward gates_;
  DeltaRuleForward rule_;
};

TEST(DeltaNetReference, GradientsMatchFiniteDifferences) {
  constexpr double kStep = 1e-6;
  ReferenceDeltaNet layer({0, 1, 2, 3, 4, 0, 1});
  for (const auto& [value, gradient] : layer.Differentiate()) {
    for (int64_t i = 0; i < value.size(); ++i) {
      double& x = value.As<double>()[i];
      x += kStep;
      const double above = layer.Loss();
      x -= 2 * kStep;
      const double below = layer.Loss();
      x += kStep;
      EXPECT_NEAR(gradient.As<double>()[i], (above - below) / (2 * kStep),
                  1e-7);
    }
  }
}

TEST(DeltaNetReference, PackedDocumentsGiveWhatTheyGiveSingly) {
  ReferenceDeltaNet packed({0, 1, 2, 3, 0, 1, 2});
  EXPECT_NEAR(packed.Loss(), packed.Loss({0, 4}) + packed.Loss({4, 7}), 1e-12);
  ReferenceDeltaNet joined({0, 1, 2, 3, 4, 5, 6});
  EXPECT_GT(std::abs(joined.Loss() - packed.Loss()), 1e-3);
}

absl::Status CheckDeltaRuleOnCpu(const std::vector<Scenario>& scenarios) {
  return CheckScenarios(scenarios, {CreateCpuDevice({.threads = 3}).get(),
                                    CreateCpuDevice({.threads = 1}).get()});
}

TEST(CpuDeltaRule, ResetsItsStateAtEveryPlaceInAChunk) {
  EXPECT_OK(CheckDeltaRuleOnCpu(
      {DeltaRuleAcrossEdge(DType::kF32, kDeltaChunk, kDeltaChunk / 2)}));
}

TEST(CpuDeltaRule, CarriesItsStateAndItsGradientFromPassToPass) {
  constexpr int64_t kLength = 2 * kDeltaPassTokens + 5;
  EXPECT_OK(CheckDeltaRuleOnCpu(
      {DeltaRule(DType::kF32,
                 {2, kLength, 2, 2, 3, 2, {kLength + kDeltaPassTokens}}),
       DeltaRule(DType::kF32, {131, 3, 1, 2, 3, 2}),
       DeltaRuleInPieces(DType::kF32, {1, kLength, 1, 1, 3, 2},
                         {2, kLength - 4, 2})}));
}

TEST(CpuDeltaRule, MatchesTheReferenceInRandomShapes) {
  Random random(7);
  std::vector<Scenario> all;
  while (all.size() < 20) {
    const int64_t key_heads = random.Between(1, 3);
    all.push_back(DeltaRule(DType::kF32, {random.Between(1, 3),
                                          random.Between(2, 100),
                                          key_heads,
                                          key_heads * random.Between(1, 3),
                                          random.Between(1, 40),
                                          random.Between(1, 40),
                                          {random.Between(1, 100)},
                                          -random.Uniform()}));
  }
  EXPECT_OK(CheckDeltaRuleOnCpu(all));
}

TEST(DeltaRuleWorkspace, HardlyGrowsPastOnePassAndNeverAsTheBatchShrinks) {
  const auto floats = [](int64_t sequences, int64_t length) {
    const DeltaRuleShape shape{sequences * length, length, 16, 32, 128, 128};
    EXPECT_LT(shape.ForwardWorkspace(), shape.BackwardWorkspace());
    return shape.BackwardWorkspace();
  };
  EXPECT_EQ(floats(512, 2048), floats(4, 2048));
  EXPECT_LT(floats(1, 64 * kDeltaPassTokens),
            floats(1, kDeltaPassTokens) * 5 / 4);
  Random random(2);
  for (int i = 0; i < 1000; ++i) {
    const int64_t sequences = random.Between(1, 9);
    const int64_t length = random.Between(1, 20'000);
    EXPECT_LE(floats(random.Between(1, sequences), random.Between(1, length)),
              floats(sequences, length));
  }
}

}  // namespace
}  // namespace lockstep
