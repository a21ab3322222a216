// The Hopper matmul, under the harness.
#include "kernels/cuda/matmul/hopper_matmul.h"

#include "kernels/selftest/gated_scenarios.h"
#include "kernels/selftest/suite.h"
#include "tests/cuda/emulated_gpu.h"

namespace lockstep {
namespace {

std::unique_ptr<cuda::CudaDevice> GpuWithHopperMatMul(uint64_t seed = 1,
                                                      int sms = 4) {
  auto gpu = EmulatedGpuOf(fmt::format("sms={}", sms), seed);
  gpu->matmul().AllowHopper(true);
  return gpu;
}

using GatedConformance = testing::TestWithParam<std::pair<std::string, DType>>;

INSTANTIATE_TEST_SUITE_P(
    OnHopper, GatedConformance,
    testing::Values(std::pair{"GatedEpilogues", DType::kBF16},
                    std::pair{"GatedEpilogues", DType::kF16},
                    std::pair{"Fp8GatedEpilogues", DType::kBF16}),
    [](const auto& test) {
      return fmt::format("{}_{}", test.param.first, NameOf(test.param.second));
    });

TEST_P(GatedConformance, MatchesTheReferenceInAnyOrderOfThreads) {
  const auto& [name, dtype] = GetParam();
  const std::vector<ConformanceCase> suite = ConformanceSuite();
  const auto gpu = GpuWithHopperMatMul();
  harness::StartCountingTraffic();
  EXPECT_OK(CheckScenarios(
      std::ranges::find(suite, name, &ConformanceCase::name)->scenarios(dtype),
      std::vector<Device*>(dtype == DType::kBF16 ? 2 : 1, gpu.get())));
  EXPECT_GT(harness::StopCountingTraffic().bulk_copied_bytes, 0);
}

// One block goes round its ring many times, and many blocks have a tile each or
// none.
TEST(HopperMatMul, GivesTheSameBitsOnAnyNumberOfMultiprocessors) {
  Random random(22);
  for (int i = 0; i < 8; ++i) {
    const bool in_fp8 = i % 2 == 1;
    const int64_t unit = in_fp8 ? 16 : 8;
    const GatedShape shape{
        in_fp8 ? 16 * random.Between(1, 18) : random.Between(1, 280),
        unit * random.Between(1, 18), unit * random.Between(1, 18)};
    const Scenario scenario =
        in_fp8 ? GatedMatMulsInFp8(shape)
               : GatedMatMuls(DType::kBF16, Activation::kSwiGlu, shape);
    const auto gpu = GpuWithHopperMatMul(i, 40);
    const auto stream = gpu->CreateStream(StreamRole::kCompute);
    const auto crowded = gpu->CreateStream(StreamRole::kCompute);
    gpu->SetCollectiveMultiprocessors(40 - 1 - i % 3);
    crowded->ExpectCollectives(true);
    Workbench many(*gpu, *stream, i);
    Workbench few(*gpu, *crowded, i);
    harness::ResetCalls();
    for (Workbench* bench : {&many, &few}) {
      scenario(*bench);
      ASSERT_OK(bench->Finish());
    }
    EXPECT_EQ(harness::Calls().matmuls, 0);
    EXPECT_OK(few.CheckSameBitsAs(many)) << i;
    EXPECT_OK(CheckScenarios({scenario}, {gpu.get()})) << i;
  }
}

TEST(HopperMatMul, TakesEveryTileOnceWhenItsRowsAreCutIntoPanels) {
  const auto gpu = GpuWithHopperMatMul(1, 5);
  EXPECT_OK(CheckScenarios(
      {GatedMatMuls(DType::kBF16, Activation::kSwiGlu, {33 * 128 + 1, 8, 72})},
      {gpu.get()}));
}

// Apart, each direction would move 2 more bytes for each element of `out`, and
// backward 4.
TEST(HopperMatMul, MovesEachValueOnceAndInWholeSectors) {
  using Epilogue = MatMul::Epilogue;
  constexpr int64_t kSide = 128, kCells = kSide * kSide;
  const auto gpu = GpuWithHopperMatMul();
  DeviceTensors tensors(*gpu);
  const auto matrix = [&](DType dtype, int64_t rows = 1, int64_t cols = 1) {
    return tensors.New(dtype, rows * kSide, cols * kSide);
  };
  const auto expect_moves = [&](const MatMul& op, int64_t read,
                                int64_t written) {
    ASSERT_OK(tensors.stream().Synchronize());
    harness::StartCountingTraffic();
    tensors.stream().Run(op);
    ASSERT_OK(tensors.stream().Synchronize());
    const harness::Traffic traffic = harness::StopCountingTraffic();
    // FP8 also reads and writes a few scales.
    constexpr double kFew = 0.1 * kCells;
    EXPECT_NEAR(32 * traffic.loads.sectors, read * kCells, kFew);
    EXPECT_NEAR(32 * traffic.stores.sectors, written * kCells, kFew);
  };
  constexpr DType kBf16 = DType::kBF16;
  MatMul forward{.a = matrix(kBf16),
                 .b = matrix(kBf16, 2),
                 .transpose_b = true,
                 .out = matrix(kBf16, 1, 2),
                 .epilogue = Epilogue::kGated,
                 .aux = matrix(kBf16)};
  MatMul backward{.a = matrix(kBf16),
                  .b = matrix(kBf16),
                  .out = matrix(kBf16),
                  .epilogue = Epilogue::kGatedGradient,
                  .aux = forward.out};
  expect_moves(forward, 0, 6);
  expect_moves(backward, 4, 4);

  auto* scaling = tensors.Scalars(Fp8Scaling());
  forward.a = matrix(DType::kE4M3);
  forward.b = matrix(DType::kE4M3, 2);
  forward.aux = {};
  forward.fp8 = {matrix(DType::kE4M3), matrix(DType::kE4M3), scaling};
  forward.fast_accumulation = true;
  backward.a = matrix(DType::kE5M2);
  backward.b = matrix(DType::kE4M3);
  backward.transpose_b = true;
  backward.fp8 = {matrix(DType::kE5M2, 1, 2), matrix(DType::kE5M2, 2), scaling};
  for (MatMul* op : {&forward, &backward})
    op->a_scaling = op->b_scaling = scaling;
  expect_moves(forward, 0, 6);
  expect_moves(backward, 4, 4);
}

}  // namespace
}  // namespace lockstep
