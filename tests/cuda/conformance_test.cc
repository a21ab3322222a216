// The conformance suite on the CUDA back end, under the harness.
#include "kernels/selftest/routing_scenarios.h"
#include "kernels/selftest/scenarios.h"
#include "kernels/selftest/suite.h"
#include "tests/cuda/emulated_gpu.h"

namespace lockstep {
namespace {

using CudaConformance =
    testing::TestWithParam<std::tuple<ConformanceCase, DType>>;

std::string NameOfCase(
    const testing::TestParamInfo<CudaConformance::ParamType>& test) {
  return fmt::format("{}_{}", std::get<0>(test.param).name,
                     NameOf(std::get<1>(test.param)));
}

std::vector<CudaConformance::ParamType> CasesInEachType() {
  std::vector<CudaConformance::ParamType> cases;
  for (const ConformanceCase& test : ConformanceSuite()) {
    for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
      if (test.AppliesTo(dtype)) cases.emplace_back(test, dtype);
    }
  }
  return cases;
}

INSTANTIATE_TEST_SUITE_P(Emulated, CudaConformance,
                         testing::ValuesIn(CasesInEachType()), NameOfCase);

TEST_P(CudaConformance, MatchesTheReferenceInAnyOrderOfThreads) {
  const auto& [test, dtype] = GetParam();

  const auto gpu = EmulatedGpu();
  // The second run is shuffled anew. One type shows as much as three would.
  const std::vector<Device*> runs(dtype == DType::kBF16 ? 2 : 1, gpu.get());
  EXPECT_OK(CheckScenarios(test.scenarios(dtype), runs));
}

std::vector<ConformanceCase> AttentionCases() {
  std::vector<ConformanceCase> cases = ConformanceSuite();
  std::erase_if(
      cases, [](const ConformanceCase& test) { return !test.is_attention(); });
  return cases;
}

using HopperConformance = CudaConformance;

// In FP32 it has the built-in engine's kernels.
INSTANTIATE_TEST_SUITE_P(Emulated, HopperConformance,
                         testing::Combine(testing::ValuesIn(AttentionCases()),
                                          testing::Values(DType::kBF16,
                                                          DType::kF16)),
                         NameOfCase);

TEST_P(HopperConformance, MatchesTheReferenceInAnyOrderOfThreads) {
  const auto& [test, dtype] = GetParam();
  const auto gpu = EmulatedHopper();
  const std::vector<Device*> runs(dtype == DType::kBF16 ? 2 : 1, gpu.get());
  EXPECT_OK(CheckScenarios(test.scenarios(dtype), runs));
}

// The engines share the rest, and its heads of 256 too.
TEST(HopperFusedAttention, MatchesTheReferenceInAnyOrderOfThreads) {
  const auto gpu = EmulatedHopper(1, "", cuda::HopperFusedAttention());
  for (const ConformanceCase& test : AttentionCases()) {
    if (test.name != "AttentionWithAlignedHeads" &&
        test.name != "AttentionAtTileEdges")
      continue;
    EXPECT_OK(CheckScenarios(test.scenarios(DType::kBF16), {gpu.get()}))
        << test.name;
  }
  // The narrow workspace has room for two of the three key heads at a time.
  EXPECT_OK(CheckScenarios(
      {DocumentsAcrossEdge(DType::kBF16, 128, 64),
       Attention(DType::kF16, {1, 200, 3, 3, 64, 0, 0, 1, 0, false, 204}),
       Attention(DType::kF16, {1, 270, 2, 1, 72, 150, 0})},
      {gpu.get(), gpu.get()}));
}

// One block goes round its rings many times, and many blocks have a piece each
// or none.
TEST(HopperAttention, GivesTheSameBitsOnAnyNumberOfMultiprocessors) {
  Random random(4);
  for (int i = 0; i < 12; ++i) {
    const int64_t key_heads = random.Between(1, 2);
    const AttentionCase shape{random.Between(1, 3),
                              random.Between(1, 200),
                              key_heads * random.Between(1, 2),
                              key_heads,
                              8 * random.Between(1, 8 << i % 3),
                              random.Between(0, 1) * random.Between(1, 150),
                              random.Between(0, 1) * 0.03 * random.Uniform()};
    const auto gpu = EmulatedHopper(
        i, "sms=40",
        i < 8 ? cuda::HopperAttention() : cuda::HopperFusedAttention());
    const auto stream = gpu->CreateStream(StreamRole::kCompute);
    const auto crowded = gpu->CreateStream(StreamRole::kCompute);
    gpu->SetCollectiveMultiprocessors(40 - 1 - i % 3);
    crowded->ExpectCollectives(true);
    Workbench many(*gpu, *stream, i);
    Workbench few(*gpu, *crowded, i);
    const Scenario scenario = Attention(DType::kBF16, shape);
    for (Workbench* bench : {&many, &few}) {
      scenario(*bench);
      ASSERT_OK(bench->Finish());
    }
    EXPECT_OK(few.CheckSameBitsAs(many)) << i;
    EXPECT_OK(CheckScenarios({scenario}, {gpu.get()})) << i;
  }
}

// A sequence's keys and values take 8 MiB, so only two fit the cache at once.
TEST(HopperAttention, TakesEveryPieceOnceWhenTheCacheCutsItIntoSections) {
  const auto gpu = EmulatedHopper();
  DeviceTensors tensors(*gpu);
  constexpr int64_t kLength = 8200, kTokens = 5 * kLength, kSize = 256;
  const auto matrix = [&] { return tensors.New(DType::kBF16, kTokens, kSize); };
  const Tensor v =
      tensors.Fill(matrix(), [](int64_t i) { return 1 + i / kSize % 100; });
  const Tensor out = matrix();
  // Each token is a document, so its output is its own value.
  tensors.stream().Run(AttentionForward{
      v, v, v, tensors.New(DType::kI32, 1, kTokens), kLength, kSize, 0, out,
      tensors.New(DType::kF32, kTokens, 1), 1e-6F});
  EXPECT_TRUE(tensors.Read(out) == tensors.Read(v));
}

// A false alarm in the start-up self-test would stop a sound job.
TEST(CudaKernels, ShortAttentionPassesWithAnyRandomValues) {
  const auto gpu = EmulatedGpu();
  for (const int64_t length : {4, 16})
    EXPECT_OK(CheckScenarios(
        std::vector(300,
                    Attention(DType::kBF16, {1, length, 1, 1, 8, 0, 0.005})),
        {gpu.get()}));
}

TEST(CudaKernels, FitTheGpusWithTheLeastSharedMemory) {
  const auto gpu = EmulatedGpuOf("capability=8.6");
  ASSERT_TRUE(Mentions(gpu->Description(), {"sm_86"}));
  EXPECT_OK(CheckScenarios(
      {Attention(DType::kBF16, {1, 9, 1, 1, 64, 0, 0}),
       Attention(DType::kBF16, {1, 9, 1, 1, 128, 0, 0}),
       Attention(DType::kBF16, {1, 9, 1, 1, 256, 0, 0}),
       Attention(DType::kBF16, {1, 9, 1, 1, cuda::kMaxHeadSize, 0, 0}),
       Attention(DType::kF32, {1, 9, 1, 1, 256, 0, 0}),
       Attention(DType::kF32, {1, 9, 1, 1, cuda::kMaxHeadSize, 0, 0}),
       Classifier(DType::kBF16, 1, 60'000, true)},
      {gpu.get()}));
}

// Only at such sizes do the runs of picks and the chunks of tokens grow.
TEST(CudaKernels, SortAndBalanceAHundredThousandTokens) {
  const auto gpu = EmulatedGpu();
  EXPECT_OK(CheckScenarios(
      {Sorting({100'000, 128, 3}, 120), Balancing({1, 100'000, 0, 150}, 4, 1)},
      {gpu.get()}));
}

TEST(CudaMatMul, AddsTheBiasItselfWhereCublasHasNoEpilogue) {
  for (uint64_t seed = 1; seed <= 6; ++seed) {
    const auto gpu = EmulatedGpu(seed);
    harness::SupportBiasEpilogue(false);
    EXPECT_OK(CheckScenarios(
        {Product(DType::kBF16,
                 {24, 40, 16, false, true, ProductShape::Ending::kBias})},
        {gpu.get()}));
  }
}

TEST(CudaMatMul, Fp32IsFp32UnlessTf32IsAllowed) {
  const auto gpu = EmulatedGpu();
  const auto within = [&](double noise) {
    return CheckScenarios(
        {Product(DType::kF32, {.m = 32, .n = 32, .k = 32, .noise = noise})},
        {gpu.get()});
  };
  EXPECT_OK(within(1e-6));
  gpu->matmul().AllowTf32(true);
  EXPECT_TRUE(FailsWith(within(1e-6), {"MatMul"}));
  EXPECT_OK(within(1e-3));
}

}  // namespace
}  // namespace lockstep
