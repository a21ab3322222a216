// How a job picks its grouped matmuls' kernels, checks them, and keeps the
// picks.
#include "worker/cuda/grouped_choice.h"

#include "kernels/reference/reference_device.h"
#include "tests/cuda/emulated_gpu.h"
#include "tests/cuda/gpu_ranks.h"
#include "tests/cuda/grouped_kernels.h"
#include "worker/cuda/grouped_check.h"
#include "worker/cuda/matmul_choice.h"
#include "worker/engine/dry_run.h"

namespace lockstep {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class GroupedChoice : public testing::Test {
 protected:
  GroupedChoice() {
    spec_.set_output_dir("out");
    spec_.mutable_tuning()->set_measure_matmuls(true);
    preparation_.keep = [this](const KernelChoices& choices) {
      kept_ = choices;
      return absl::OkStatus();
    };
    preparation_.notify = [this](const std::string& text) {
      notices_.push_back(text);
    };
    preparation_.end_attempt = [this](const internal::WorkerOutcome& outcome) {
      ended_ = outcome;
    };
  }

  absl::Status Attempt(const std::string& machine = "") {
    notices_.clear();
    gpu_.reset();
    gpu_ = EmulatedGpuOf(machine);
    gpu_->grouped().UseByDefault(cuda::GroupedKernel::kPlain);
    return ChooseGroupedKernels(ops_, spec_, *gpu_, preparation_);
  }

  std::vector<std::string> Picks() const {
    std::vector<std::string> picks;
    picks.reserve(ops_.size());
    for (const cuda::GroupedOp& op : ops_)
      picks.push_back(preparation_.choices.at("grouped " +
                                              cuda::GroupedEngine::KindOf(op)));
    return picks;
  }

  // What the device runs the adapter's matmul on, at another number of rows.
  std::string_view KernelInUse() {
    DeviceTensors tensors(*gpu_);
    auto op = std::get<GroupedMatMul>(ops_[1]);
    op.ends = tensors.Fill(tensors.New(DType::kI32, 1, 4),
                           [](int64_t i) { return i; });
    op.a.rows = op.out.rows = 3;
    for (Tensor* tensor : {&op.a, &op.b.first, &op.out})
      tensor->data = tensors.New(DType::kBF16, 4 * op.b.spacing, 80).data;
    return NameOf(BestGroupedKernelIn([&] {
      tensors.stream().Run(op);
      EXPECT_OK(tensors.stream().Synchronize());
    }));
  }

  std::vector<cuda::GroupedOp> ops_ = DryExpertOps();
  v1::JobSpec spec_;
  std::unique_ptr<cuda::CudaDevice> gpu_;
  Preparation preparation_;
  KernelChoices kept_;
  std::vector<std::string> notices_;
  std::optional<internal::WorkerOutcome> ended_;
};

TEST_F(GroupedChoice, TheFastestIsPickedOnceAndOtherRanksFollow) {
  ASSERT_OK(Attempt());
  EXPECT_THAT(Picks(), ElementsAre("hopper", "hopper", "hopper", "mma"));
  EXPECT_THAT(notices_, IsEmpty());
  // A crash in the trial would have left this behind.
  EXPECT_TRUE(kept_.contains("unusable grouped hopper"));
  // Stored jobs depend on the spelling.
  EXPECT_THAT(
      FormatKernelChoices(preparation_.choices),
      testing::AllOf(
          HasSubstr("\ngrouped NT BF16[72/80@16] 4xBF16[8/152x72/80@16] "
                    "BF16[8/80@16]=hopper\n"),
          testing::Not(HasSubstr("unusable"))));

  ops_.resize(2);
  const ScopedVariable slow("LOCKSTEP_HARNESS_WGMMA", "slow");
  for (const bool decides : {true, false}) {
    preparation_ = {.choices = preparation_.choices, .decides = decides};
    ASSERT_OK(Attempt());
    EXPECT_EQ(KernelInUse(), "hopper");
  }
  preparation_ = {};
  ASSERT_OK(Attempt());
  EXPECT_EQ(KernelInUse(), "mma");
}

TEST_F(GroupedChoice, UnmeasuredOnlyWideMatMulsTakeHopperAndOnlyOnSm90) {
  spec_.mutable_tuning()->set_measure_matmuls(false);
  ops_.resize(2);
  ASSERT_OK(Attempt());
  EXPECT_THAT(Picks(), ElementsAre("hopper", "mma"));
  preparation_.choices.clear();
  ASSERT_OK(Attempt("capability=8.0"));
  EXPECT_THAT(Picks(), ElementsAre("mma", "mma"));
}

TEST_F(GroupedChoice, AWrongKernelCostsOneWarningEvenOnceItWasPicked) {
  ops_.resize(2);
  ASSERT_OK(Attempt());
  const ScopedVariable wrong("LOCKSTEP_HARNESS_WGMMA", "wrong");
  ASSERT_OK(Attempt());
  EXPECT_THAT(
      notices_,
      ElementsAre(HasSubstr("hopper kernel for grouped matmuls is left out")));
  EXPECT_EQ(KernelInUse(), "mma");
  ASSERT_OK(Attempt());
  EXPECT_THAT(notices_, IsEmpty());
  EXPECT_THAT(Picks(), ElementsAre("mma", "mma"));
}

TEST_F(GroupedChoice, AFaultRestartsTheWorkersWithoutThatKernel) {
  ops_.resize(2);
  const ScopedVariable faults("LOCKSTEP_HARNESS_WGMMA", "faults");
  EXPECT_FALSE(Attempt().ok());
  ASSERT_TRUE(ended_.has_value());
  EXPECT_EQ(ended_->kind(), internal::WorkerOutcome::INTERRUPTED);
  preparation_.choices = kept_;
  ASSERT_OK(Attempt());
  EXPECT_EQ(KernelInUse(), "mma");
}

TEST_F(GroupedChoice, ADamagedPickIsNamed) {
  preparation_.choices["grouped " + cuda::GroupedEngine::KindOf(ops_[0])] = "1";
  EXPECT_TRUE(FailsWith(Attempt(), {"out/kernel-choices.txt", "Remove"}));
}

TEST_F(GroupedChoice, AFewExpertsStandForAStackThatDoesNotFit) {
  auto& op = std::get<GroupedMatMul>(ops_[1]);
  op.ends.cols = op.b.count = 1000;
  op.b.spacing = 10'000;
  const auto gpu = EmulatedGpuOf("memory_mib=1024");
  cuda::TrialBench bench(*gpu);
  EXPECT_OK(CheckGrouped(*gpu, bench, op, cuda::GroupedKernel::kMma));
}

// Experts as gpt-oss has them, wide enough for large tiles. Each token picks
// them all, so that rounding cannot send one elsewhere.
v1::ResolvedJob JobWithExperts(const std::string& changes) {
  v1::ResolvedJob job = TinyGpuJob(
      "llama",
      "training {precision: PRECISION_BF16} tuning {cuda_graph: false} " +
          changes);
  v1::ModelShape& shape = *job.mutable_shape();
  shape.set_family("gpt_oss");
  shape.set_layers(1);
  shape.set_activation(v1::ModelShape::ACTIVATION_CLAMPED_SWIGLU);
  shape.mutable_experts()->set_count(2);
  shape.mutable_experts()->set_per_token(2);
  shape.mutable_experts()->set_width(72);
  shape.mutable_experts()->set_biases(true);
  return job;
}

TEST_F(GroupedChoice, AJobRunsOnlyKindsThatWereCheckedAndFollowsTheReference) {
  for (const char* changes : {"", "model {lora {rank: 4}}"}) {
    SCOPED_TRACE(changes);
    const v1::ResolvedJob job = JobWithExperts(changes);
    const auto gpu = EmulatedGpu();
    Preparation preparation{.training_batch_sizes = {3, 1},
                            .validation_batch_sizes = {3}};
    {
      CheckedMatMuls checked(*gpu, preparation.notify);
      ASSERT_OK(ChooseMatMuls(job, *gpu, checked, preparation));
    }
    std::set<std::string> picks;
    gpu->grouped().BeforeEachRun([&](const cuda::GroupedOp& op) {
      picks.insert(
          preparation.choices["grouped " + cuda::GroupedEngine::KindOf(op)]);
      return absl::OkStatus();
    });
    AbsentPeers alone(0, 1);
    EXPECT_THAT(ValueOf(RunShortJob(job, *gpu, alone)),
                testing::Pointwise(testing::DoubleNear(3e-3),
                                   ValueOf(RunShortJob(
                                       job, *CreateReferenceDevice(), alone))));
    EXPECT_THAT(picks, ElementsAre("hopper", "mma"));
  }
}

}  // namespace
}  // namespace lockstep
