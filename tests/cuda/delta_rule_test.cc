// The delta rule's two sets of kernels, beyond the conformance suite.
#include <cmath>

#include "kernels/delta_rule_passes.h"
#include "kernels/selftest/linear_attention_scenarios.h"
#include "tests/cuda/emulated_gpu.h"

namespace lockstep {
namespace {

class DeltaRuleKernels : public testing::TestWithParam<bool> {
 protected:
  DeltaRuleKernels() { gpu_->UseTensorCoresForDeltaRule(GetParam()); }

  // Appends ops on seeded inputs. Their matrices' rows are `stride` apart, in
  // memory of which only those rows are touched. Returns the gradients.
  std::vector<Tensor> DescribeLayer(DeviceTensors& tensors,
                                    const Tensor& positions, int64_t stride,
                                    std::vector<Op>& ops) const {
    const int64_t tokens = positions.cols;
    void* data = nullptr;
    EXPECT_EQ(cudaMalloc(&data, 2 * tokens * stride), cudaSuccess);
    const Tensor all = Tensor::Dense(data, DType::kBF16, tokens, stride);
    Range cols;
    const auto next = [&](int64_t width) {
      cols = {cols.end, cols.end + width};
      return all.Cols(cols);
    };
    const auto seeded = [&](int64_t rows, int64_t width) {
      return tensors.Fill(tensors.New(DType::kBF16, rows, width),
                          [](int64_t i) { return std::sin(i * i); });
    };
    const auto input = [&](int64_t width) {
      const Tensor t = next(width);
      ops.emplace_back(Convert{seeded(tokens, width), t});
      return t;
    };
    const auto gates = [&] { return tensors.New(DType::kF32, tokens, 1); };
    const ConvolutionForward convolution{input(16), seeded(16, 4), positions, 8,
                                         next(16)};
    const Tensor v = input(8);
    const DeltaGatesForward decays{v.Cols({0, 1}), v.Cols({1, 2}), seeded(1, 1),
                                   seeded(1, 1),   gates(),        gates()};
    const DeltaRuleForward rule{
        .q = convolution.out.Cols({0, 8}),
        .k = convolution.out.Cols({8, 16}),
        .v = v,
        .log_decay = decays.log_decay,
        .beta = decays.beta,
        .positions = positions,
        .sequence_length = tokens,
        .key_size = 8,
        .scale = 1,
        .out = next(8),
        .workspace = tensors.New(DType::kF32, 1, 16384)};
    const Tensor d_out = next(8);
    const Tensor d_keys = next(16);
    const Tensor d_v = next(8);
    const Tensor d_in = next(16);
    const DeltaRuleBackward backward{
        rule,    d_out,   d_keys.Cols({0, 8}), d_keys.Cols({8, 16}), d_v,
        gates(), gates(), rule.workspace};
    const Tensor results = tensors.New(DType::kBF16, tokens, 24);
    ops.insert(
        ops.end(),
        {convolution, decays, rule,
         GateForward{GateKind::kSilu, rule.out, v, {}, d_out},
         GateBackward{GateKind::kSigmoid, v, rule.out, d_out, d_out, rule.out},
         backward, ConvolutionBackward{convolution, d_keys, d_in},
         Convert{all.Cols({cols.end - results.cols, cols.end}), results}});
    return {results, backward.d_log_decay, backward.d_beta};
  }

  std::vector<double> ReadAll(const std::vector<Tensor>& results) {
    std::vector<double> all;
    for (const Tensor& result : results) {
      const std::vector<double> values = tensors_.Read(result);
      all.insert(all.end(), values.begin(), values.end());
    }
    return all;
  }

  std::vector<double> RunLayer(int64_t stride) {
    std::vector<Op> ops;
    const std::vector<Tensor> results =
        DescribeLayer(tensors_, positions_, stride, ops);
    for (const Op& op : ops) tensors_.stream().Run(op);
    return ReadAll(results);
  }

  void CutDocumentsOf(int64_t length) {
    tensors_.Fill(positions_, [&](int64_t i) { return i % length; });
  }

  // It has the least shared memory.
  std::unique_ptr<cuda::CudaDevice> gpu_ = EmulatedGpuOf("capability=8.6");
  DeviceTensors tensors_{*gpu_};
  Tensor positions_ = tensors_.New(DType::kI32, 1, 70);
};

INSTANTIATE_TEST_SUITE_P(Emulated, DeltaRuleKernels, testing::Bool(),
                         [](const auto& test) {
                           return test.param ? "TensorCores" : "Plain";
                         });

TEST_P(DeltaRuleKernels, ResetTheStateOnBothSidesOfAChunksEdge) {
  EXPECT_OK(CheckScenarios({DeltaRuleAcrossEdge(DType::kBF16, kDeltaChunk, 3)},
                           {gpu_.get()}));
}

TEST_P(DeltaRuleKernels, FitTheGpusWithTheLeastSharedMemory) {
  EXPECT_OK(CheckScenarios({DeltaRule(DType::kBF16, {1, 2, 1, 1, 128, 8})},
                           {gpu_.get()}));
}

TEST_P(DeltaRuleKernels, CarryTheStateAndItsGradientFromPassToPass) {
  EXPECT_OK(CheckScenarios(
      {DeltaRule(DType::kBF16, {1, kDeltaPassTokens + 20, 1, 1, 8, 8})},
      {gpu_.get()}));
}

TEST_P(DeltaRuleKernels, ReachPast32BitIndexes) {
  harness::RunOnlyEdgeBlocks(1000);  // All, but large memory is not poisoned.
  CutDocumentsOf(67);
  const std::vector<double> near = RunLayer(128);
  EXPECT_THAT(near, testing::Contains(testing::Gt(0.01)));
  EXPECT_EQ(RunLayer(int64_t{1} << 26), near);
}

TEST_P(DeltaRuleKernels, ReplayInAGraphWithOtherDocuments) {
  std::vector<Op> ops;
  const std::vector<Tensor> results =
      DescribeLayer(tensors_, positions_, 128, ops);
  const auto side = gpu_->CreateStream(StreamRole::kCommunication);
  const auto graph = gpu_->Capture(tensors_.stream(), *side, [&] {
    for (const Op& op : ops) tensors_.stream().Run(op);
  });
  for (const int64_t length : {70, 9}) {
    CutDocumentsOf(length);
    graph->Launch();
    EXPECT_EQ(ReadAll(results), RunLayer(128));
  }
}

}  // namespace
}  // namespace lockstep
