// Faults planted in the delta rule's Tensor Core kernels.
#include "kernels/selftest/linear_attention_scenarios.h"
#include "tests/cuda/emulated_gpu.h"
#include "tests/cuda/planted_faults.h"
#include "worker/cuda/delta_rule_trial.h"

namespace lockstep {
namespace {

using cuda::Fault;

class PlantedDeltaRuleFault : public testing::Test {
 protected:
  ~PlantedDeltaRuleFault() override { cuda::planted = Fault::kNone; }

  absl::Status CheckWith(Fault fault) {
    cuda::planted = fault;
    return CheckScenarios({DeltaRuleAcrossEdge(DType::kBF16, 64, 1)},
                          {gpu_.get()});
  }

  std::unique_ptr<cuda::CudaDevice> gpu_ = EmulatedGpu();
};

TEST_F(PlantedDeltaRuleFault, FailsConformance) {
  EXPECT_OK(CheckWith(Fault::kNone));
  for (const Fault fault : {Fault::kStateNotReset, Fault::kStateResetLate,
                            Fault::kGradientNotReset, Fault::kNoWaitForTile}) {
    EXPECT_TRUE(FailsWith(CheckWith(fault), {"DeltaRule", "should be"}))
        << static_cast<int>(fault);
  }
}

TEST_F(PlantedDeltaRuleFault, CostsAJobAWarningAndLeavesItTheRecurrence) {
  for (const Fault fault : {Fault::kNone, Fault::kStateNotReset,
                            Fault::kStateResetLate, Fault::kGradientNotReset}) {
    SCOPED_TRACE(static_cast<int>(fault));
    int warnings = 0;
    Preparation preparation{.notify = [&](const std::string& text) {
      ++warnings;
      EXPECT_TRUE(Mentions(text, {"delta rule", "slower", "should be"}));
    }};
    cuda::planted = fault;
    // The second is a restart, which keeps the first one's choice.
    for (int attempt = 0; attempt < 2; ++attempt) {
      ASSERT_OK(TryDeltaRuleOnTensorCores({{.key_size = 16, .value_size = 8}},
                                          DType::kBF16, *gpu_, preparation));
    }
    EXPECT_EQ(warnings, fault == Fault::kNone ? 0 : 1);
    // Only the Tensor Cores' kernels have this fault.
    EXPECT_EQ(CheckWith(Fault::kStateNotReset).ok(), fault != Fault::kNone);
  }
}

TEST_F(PlantedDeltaRuleFault, CostsEvalAndSampleAWarningAndNoResult) {
  for (const Fault fault : {Fault::kNone, Fault::kStateNotReset}) {
    int warnings = 0;
    CheckDeltaRuleAtFirstUse(*gpu_,
                             [&](const std::string& /*text*/) { ++warnings; });
    EXPECT_OK(CheckWith(fault));
    EXPECT_EQ(warnings, fault == Fault::kNone ? 0 : 1);
  }
}

}  // namespace
}  // namespace lockstep
