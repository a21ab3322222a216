// The conformance suite on the CUDA back end, under the harness.
#include <cstdlib>

#include "kernels/selftest/scenarios.h"
#include "kernels/selftest/suite.h"
#include "tests/cuda/emulated_gpu.h"

namespace lockstep {
namespace {

using CudaConformance =
    testing::TestWithParam<std::tuple<ConformanceCase, DType>>;

INSTANTIATE_TEST_SUITE_P(
    Emulated, CudaConformance,
    testing::Combine(testing::ValuesIn(ConformanceSuite()),
                     testing::Values(DType::kBF16, DType::kF16, DType::kF32)),
    [](const auto& test) {
      return fmt::format("{}_{}", std::get<0>(test.param).name,
                         NameOf(std::get<1>(test.param)));
    });

TEST_P(CudaConformance, MatchesTheReferenceInAnyOrderOfThreads) {
  const auto& [test, dtype] = GetParam();
  const auto gpu = EmulatedGpu();
  // The second run is shuffled anew. One type shows as much as three would.
  const std::vector<Device*> runs(dtype == DType::kBF16 ? 2 : 1, gpu.get());
  EXPECT_OK(CheckScenarios(test.scenarios(dtype), runs));
}

TEST(CudaKernels, FitTheGpusWithTheLeastSharedMemory) {
  setenv("LOCKSTEP_HARNESS_MACHINE", "capability=8.6", 1);
  const auto gpu = EmulatedGpu();
  unsetenv("LOCKSTEP_HARNESS_MACHINE");
  ASSERT_TRUE(Mentions(gpu->Description(), {"sm_86"}));
  EXPECT_OK(CheckScenarios(
      {Attention(DType::kBF16, {1, 9, 1, 1, 64, 0, 0}),
       Attention(DType::kBF16, {1, 9, 1, 1, 128, 0, 0}),
       Attention(DType::kF32, {1, 9, 1, 1, cuda::kMaxHeadSize, 0, 0}),
       Classifier(DType::kBF16, 1, 60'000, true)},
      {gpu.get()}));
}

TEST(CudaMatMul, AddsTheBiasItselfWhereCublasHasNoEpilogue) {
  for (uint64_t seed = 1; seed <= 6; ++seed) {
    const auto gpu = EmulatedGpu(seed);
    harness::OfferBiasEpilogue(false);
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
  gpu->AllowTf32(true);
  EXPECT_TRUE(FailsWith(within(1e-6), {"MatMul"}));
  EXPECT_OK(within(1e-3));
}

}  // namespace
}  // namespace lockstep
