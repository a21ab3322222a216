// Each kernel of the grouped matmuls, under the harness.
#include "kernels/selftest/grouped_scenarios.h"
#include "tests/cuda/emulated_gpu.h"
#include "tests/cuda/grouped_kernels.h"

namespace lockstep {
namespace {

using cuda::GroupedKernel;

class GroupedKernels : public testing::TestWithParam<GroupedKernel> {
 protected:
  // Only Hopper needs an H100. The others get the least shared memory.
  static std::unique_ptr<cuda::CudaDevice> Gpu(uint64_t seed = 1) {
    auto gpu = EmulatedGpuOf(
        GetParam() == GroupedKernel::kHopper ? "sms=3" : "capability=8.6",
        seed);
    gpu->grouped().UseByDefault(GetParam());
    return gpu;
  }

  static void ExpectRight(const std::vector<Scenario>& scenarios,
                          int runs = 1) {
    const auto gpu = Gpu();
    absl::Status status;
    EXPECT_EQ(BestGroupedKernelIn([&] {
                status = CheckScenarios(scenarios,
                                        std::vector<Device*>(runs, gpu.get()));
              }),
              GetParam());
    EXPECT_OK(status);
  }
};

INSTANTIATE_TEST_SUITE_P(Emulated, GroupedKernels,
                         testing::Values(GroupedKernel::kPlain,
                                         GroupedKernel::kMma,
                                         GroupedKernel::kHopper),
                         [](const auto& test) {
                           return std::string(NameOf(test.param));
                         });

TEST_P(GroupedKernels, MatchTheReferenceInAnyOrderOfThreads) {
  // Large tiles, whose ring goes round, with an edge on every side.
  const GroupedShape wide{{0, 5, 0, 129, 70, 0}, 104, 136};
  const GroupedShape adapter{{64, 0, 1, 200}, 200, 8};
  const GroupedShape decoding{{0, 0, 1, 0, 0, 0, 1, 0, 0}, 72, 72};
  std::vector<Scenario> all;
  for (const GroupedShape& shape : {wide, adapter, decoding}) {
    all.push_back(GroupedProducts(DType::kBF16, shape));
    all.push_back(GroupedWeightGradients(DType::kBF16, shape));
  }
  ExpectRight(all, /*runs=*/2);
}

TEST_P(GroupedKernels, MatchItWithEachActivationAndInFp16) {
  const GroupedShape shape{{3, 0, 130}, 24, 72};
  ExpectRight(
      {GroupedGatedMatMuls(DType::kBF16, Activation::kSwiGlu, shape),
       GroupedGatedMatMuls(DType::kBF16, Activation::kClampedSwiGlu, shape),
       GroupedGatedMatMuls(DType::kF16, Activation::kGeGlu, shape),
       GroupedProducts(DType::kF16, shape),
       GroupedWeightGradients(DType::kF16, shape)});
}

// Groups that end on and beside the tiles' edges, among any number of experts.
TEST_P(GroupedKernels, TakeEveryTileOnceForAnyGroups) {
  Random random(25);
  std::vector<Scenario> all = {GroupedProducts(DType::kBF16, {{600, 1}, 8, 8}),
                               GroupedProducts(DType::kBF16, {{1100}, 8, 136})};
  for (int i = 0; i < 5; ++i) {
    GroupedShape shape{{}, 8, 8 * random.Between(1, 10), i % 2};
    for (int64_t left = random.Between(1, 12); left > 0; --left)
      shape.group_rows.push_back(std::max<int64_t>(
          0, 32 * random.Between(-2, 4) + random.Between(-1, 1)));
    ++shape.group_rows.front();
    all.push_back(GroupedProducts(DType::kBF16, shape));
  }
  ExpectRight(all);
}

TEST_P(GroupedKernels, ReachAnExpertPastFourBillionElements) {
  constexpr int64_t kSide = 64, kSpacing = (int64_t{1} << 26) + kSide;
  const auto gpu = Gpu();
  DeviceTensors tensors(*gpu);
  // That keeps the memory between from being touched. No grid is so large.
  harness::RunOnlyEdgeBlocks(64);
  void* data = nullptr;
  ASSERT_EQ(cudaMalloc(&data, 2 * (kSpacing + kSide) * kSide), cudaSuccess);
  const TensorStack stack{Tensor::Dense(data, DType::kBF16, kSide, kSide), 2,
                          kSpacing};
  const Tensor ends = tensors.Fill(tensors.New(DType::kI32, 1, 2),
                                   [](int64_t i) { return 3 * i; });
  const Tensor ones = tensors.Fill(tensors.New(DType::kBF16, 3, kSide),
                                   [](int64_t /*index*/) { return 1; });
  tensors.stream().Run(GroupedWeightGradient{ends, ones, ones, stack});
  EXPECT_THAT(tensors.Read(stack[1]), testing::Each(3));
  for (const bool transposed : {false, true}) {
    const Tensor out = tensors.New(DType::kBF16, 3, kSide);
    tensors.stream().Run(GroupedMatMul{.ends = ends,
                                       .a = ones,
                                       .b = stack,
                                       .transpose_b = transposed,
                                       .out = out});
    EXPECT_THAT(tensors.Read(out), testing::Each(3 * kSide));
  }
}

TEST(GroupedMma, TakesTheGradientsOfAdaptersOfAnyRank) {
  const Scenario adapters = [](Workbench& bench) {
    bench.AllowNoise(1e-5);
    const Tensor ends = bench.Values(DType::kI32, 1, {70, 70, 75});
    const Tensor x = bench.Normal(DType::kBF16, 75, 80);
    for (const Range rank : {Range{72, 76}, {76, 80}, {73, 74}, {3, 68}}) {
      const Tensor own = x.Cols(rank);
      const Tensor all = x.Cols({0, 72});
      for (const auto& [a, b] : {std::pair{own, all}, {all, own}}) {
        bench.Run(GroupedWeightGradient{
            ends, a, b,
            TensorStack::Of(bench.Normal(DType::kF32, 3 * a.cols, b.cols), 3),
            /*accumulate=*/rank.begin % 2 == 0});
      }
    }
  };
  const auto gpu = EmulatedGpu();
  harness::StartCountingTraffic();
  EXPECT_OK(CheckScenarios({adapters}, {gpu.get()}));
  EXPECT_GT(harness::StopCountingTraffic().mmas, 0);
}

TEST(GroupedMma, ReadsEachOperandOnceForATileWithNoBankConflicts) {
  for (const int64_t side : {64, 128}) {
    const auto gpu = EmulatedGpu();
    DeviceTensors tensors(*gpu);
    const Tensor ends = tensors.Fill(tensors.New(DType::kI32, 1, 2),
                                     [&](int64_t /*index*/) { return side; });
    const Tensor a = tensors.New(DType::kBF16, side, side);
    const auto stack =
        TensorStack::Of(tensors.New(DType::kBF16, 2 * side, side), 2);
    GroupedMatMul backward{.ends = ends, .a = a, .b = stack};
    backward.out = tensors.New(DType::kBF16, side, side);
    GroupedMatMul forward = backward;
    forward.transpose_b = true;
    for (const Op& op : std::vector<Op>{
             forward, backward, GroupedWeightGradient{ends, a, a, stack}}) {
      harness::StartCountingTraffic();
      tensors.stream().Run(op);
      ASSERT_OK(tensors.stream().Synchronize());
      const harness::Traffic traffic = harness::StopCountingTraffic();
      EXPECT_EQ(traffic.loads.vector_bytes, 2 * a.bytes());
      EXPECT_EQ(traffic.mmas, side * side * side / (16 * 8 * 16));
      EXPECT_EQ(traffic.bank_conflicts, 0);
    }
  }
}

}  // namespace
}  // namespace lockstep
