// Every op, on every CPU back end and in every precision, against the
// reference.
#include "kernels/cpu/cpu_device.h"
#include "kernels/selftest/suite.h"
#include "tests/kernels/emulated_bf16.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

using cpu::InstructionSet;

struct CpuVariant {
  std::string name;
  DType dtype;
  InstructionSet instruction_set;
  bool emulate_bf16 = false;
};

std::vector<CpuVariant> CpuVariants() {
  std::vector<CpuVariant> variants = {
      {"avx512_bf16_BF16", DType::kBF16, InstructionSet::kAvx512Bf16},
      {"emulated_avx512_bf16_BF16", DType::kBF16, cpu::BestInstructionSet(),
       true}};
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

using Conformance =
    testing::TestWithParam<std::tuple<ConformanceCase, CpuVariant>>;

INSTANTIATE_TEST_SUITE_P(Cpu, Conformance,
                         testing::Combine(testing::ValuesIn(ConformanceSuite()),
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
    CpuOptions options{.threads = threads,
                       .instruction_set = variant.instruction_set};
    if (variant.emulate_bf16) options.bf16_kernel = EmulatedBf16TileKernel();
    return CreateCpuDevice(options);
  };
  EXPECT_OK(CheckScenarios(std::get<0>(GetParam()).scenarios(variant.dtype),
                           {with_threads(3).get(), with_threads(1).get()}));
}

}  // namespace
}  // namespace lockstep
