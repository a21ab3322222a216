// Every op, on every CPU back end and in every precision, against the
// reference.
#include "kernels/cpu/cpu_device.h"
#include "kernels/selftest/scenarios.h"
#include "kernels/selftest/suite.h"
#include "tests/kernels/emulated_amx.h"
#include "tests/kernels/emulated_bf16.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

using cpu::InstructionSet;

struct CpuVariant {
  std::string name;
  DType dtype;
  InstructionSet instruction_set;
  std::optional<cpu::TileKernel> emulated;
};

std::vector<CpuVariant> CpuVariants() {
  std::vector<CpuVariant> variants = {
      {"avx512_bf16_BF16", DType::kBF16, InstructionSet::kAvx512Bf16},
      {"emulated_avx512_bf16_BF16", DType::kBF16, cpu::BestInstructionSet(),
       EmulatedBf16TileKernel()},
      {"amx_BF16", DType::kBF16, InstructionSet::kAmx},
      {"emulated_amx_BF16", DType::kBF16, cpu::BestInstructionSet(),
       EmulatedAmxTileKernel()}};
  for (const InstructionSet set :
       {InstructionSet::kBaseline, InstructionSet::kAvx2,
        InstructionSet::kAvx512}) {
    for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16}) {
      variants.push_back(
          {fmt::format("{}_{}", cpu::NameOf(set), NameOf(dtype)), dtype, set});
    }
  }
  return variants;
}

// What only the CPU's own tiling can get wrong.
std::vector<ConformanceCase> CpuCases() {
  std::vector<ConformanceCase> cases = ConformanceSuite();
  cases.push_back(
      {"AttentionOfRandomShapes", [](DType compute) {
         std::vector<Scenario> all;
         Random random(3);
         while (all.size() < 8) {
           const int64_t key_heads = random.Between(1, 2);
           all.push_back(Attention(
               compute, {random.Between(1, 2), random.Between(90, 300),
                         key_heads * random.Between(1, 3), key_heads,
                         random.Between(1, 9),
                         random.Between(0, 1) * random.Between(1, 200),
                         random.Between(0, 1) * 0.02 * random.Uniform()}));
         }
         // Several tiles of keys, which all threads share.
         all.push_back(Attention(compute, {1, 600, 2, 1, 2, 0, 0}));
         // Short groups, a thread each; then more long ones than a wave holds.
         all.push_back(Attention(compute, {10, 3, 2, 2, 33, 0, 0}));
         all.push_back(Attention(compute, {16, 520, 2, 1, 1, 9, 0}));
         return all;
       }});
  // The CPU's tiles do not depend on the head size.
  std::erase_if(cases, [](const ConformanceCase& test) {
    return test.name == "AttentionAtTileEdgesOfWideHeads";
  });
  cases.push_back(
      {"AttentionAtTheCpusTileEdges", [](DType compute) {
         std::vector<Scenario> all = {DocumentsAcrossEdge(compute, 32, 96)};
         for (const int64_t edge : {96, 192, 256, 512}) {
           for (const int64_t beyond : {-1, 0, 1}) {
             all.push_back(
                 AttentionAtEdges(compute, {.tokens = edge + 100,
                                            .head_size = 32,
                                            .starts = {edge + beyond}}));
             all.push_back(
                 AttentionAtEdges(compute, {.tokens = edge + 100,
                                            .head_size = 32,
                                            .window = edge + beyond}));
           }
         }
         return all;
       }});
  return cases;
}

using Conformance =
    testing::TestWithParam<std::tuple<ConformanceCase, CpuVariant>>;

INSTANTIATE_TEST_SUITE_P(Cpu, Conformance,
                         testing::Combine(testing::ValuesIn(CpuCases()),
                                          testing::ValuesIn(CpuVariants())),
                         [](const auto& test) {
                           return fmt::format("{}_{}",
                                              std::get<0>(test.param).name,
                                              std::get<1>(test.param).name);
                         });

TEST_P(Conformance, MatchesTheReferenceOnAnyNumberOfThreads) {
  const CpuVariant& variant = std::get<1>(GetParam());
  if (variant.instruction_set > cpu::BestInstructionSet())
    GTEST_SKIP() << "this processor lacks "
                 << cpu::NameOf(variant.instruction_set);
  const auto with_threads = [&](int threads) {
    return CreateCpuDevice({.threads = threads,
                            .instruction_set = variant.instruction_set,
                            .bf16_kernel = variant.emulated});
  };
  EXPECT_OK(CheckScenarios(std::get<0>(GetParam()).scenarios(variant.dtype),
                           {with_threads(3).get(), with_threads(1).get()}));
}

}  // namespace
}  // namespace lockstep
