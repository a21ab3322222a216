// Faults planted in the mma.sync kernel for grouped matmuls.
#include "kernels/selftest/grouped_scenarios.h"
#include "tests/cuda/emulated_gpu.h"
#include "tests/cuda/grouped_kernels.h"
#include "tests/cuda/planted_faults.h"
#include "worker/cuda/grouped_choice.h"

namespace lockstep {
namespace {

using cuda::Fault;

class PlantedGroupedFault : public testing::Test {
 protected:
  ~PlantedGroupedFault() override { cuda::planted = Fault::kNone; }

  static std::unique_ptr<cuda::CudaDevice> AmpereWith(Fault fault) {
    cuda::planted = fault;
    return EmulatedGpuOf("capability=8.0");
  }

  const GroupedShape shape_{{70, 0, 5}, 264, 8};
  const std::vector<Scenario> scenarios_ = {
      GroupedProducts(DType::kBF16, shape_),
      GroupedWeightGradients(DType::kBF16, shape_)};
};

TEST_F(PlantedGroupedFault, FailsConformance) {
  const auto check = [&](Fault fault) {
    return CheckScenarios(scenarios_, {AmpereWith(fault).get()});
  };
  EXPECT_OK(check(Fault::kNone));
  for (const Fault fault : {Fault::kGroupEndsEarly, Fault::kDroppedBarrier})
    EXPECT_TRUE(FailsWith(check(fault), {"GroupedMatMul", "should be"}));
  for (const Fault fault : {Fault::kGroupEndsLate, Fault::kEmptyGroupMissed})
    EXPECT_TRUE(
        FailsWith(check(fault), {"GroupedWeightGradient", "should be"}));
}

TEST_F(PlantedGroupedFault, CostsAJobAWarningAndLeavesItThePlainKernel) {
  const std::vector<cuda::GroupedOp> ops = DryExpertOps();
  for (const Fault fault : {Fault::kNone, Fault::kGroupEndsEarly,
                            Fault::kGroupEndsLate, Fault::kEmptyGroupMissed}) {
    SCOPED_TRACE(static_cast<int>(fault));
    int warnings = 0;
    Preparation preparation{.notify = [&](const std::string& text) {
      ++warnings;
      EXPECT_TRUE(Mentions(text, {"mma kernel", "left out", "should be"}));
    }};
    ASSERT_OK(ChooseGroupedKernels(std::vector{ops[1], ops[3]}, {},
                                   *AmpereWith(fault), preparation));
    EXPECT_EQ(warnings, fault == Fault::kNone ? 0 : 1);
    EXPECT_EQ(
        preparation.choices["grouped " + cuda::GroupedEngine::KindOf(ops[1])],
        fault == Fault::kNone ? "mma" : "plain");
  }
}

TEST_F(PlantedGroupedFault, CostsEvalAndSampleAWarningAndNoResult) {
  for (const Fault fault : {Fault::kNone, Fault::kGroupEndsEarly}) {
    const auto gpu = AmpereWith(fault);
    int warnings = 0;
    const CheckedGroupedMatMuls checked(
        *gpu, [&](const std::string& /*text*/) { ++warnings; });
    const auto score = [&] {
      EXPECT_OK(CheckScenarios({scenarios_.front()}, {gpu.get()}));
    };
    score();
    EXPECT_EQ(NameOf(BestGroupedKernelIn(score)),
              fault == Fault::kNone ? "mma" : "plain");
    EXPECT_EQ(warnings, fault == Fault::kNone ? 0 : 1);
  }
}

}  // namespace
}  // namespace lockstep
