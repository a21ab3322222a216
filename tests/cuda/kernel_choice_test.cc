// How a job picks its attention engine, and keeps the pick.
#include "kernels/selftest/scenarios.h"
#include "tests/cuda/emulated_gpu.h"
#include "tests/cuda/gpu_ranks.h"
#include "worker/cuda/attention_choice.h"
#include "worker/cuda/fusion_trial.h"

namespace lockstep {
namespace {

using internal::WorkerOutcome;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

enum class Twist : uint8_t {
  kFastest,
  kFaster,
  kSlower,
  kWrong,
  kUnsteady,
  kRefuses,
  kFaults
};

// Our own kernels, with a twist.
struct TwistedEngine final : cuda::AttentionEngine {
  TwistedEngine(Twist its_twist, int& its_calls)
      : twist(its_twist), calls(its_calls) {}

  absl::Status Run(const AttentionForward& op,
                   const cuda::Queue& queue) override {
    ++calls;
    if (twist == Twist::kRefuses) return FailedPrecondition("no such plan");
    AttentionForward ours = op;
    if (twist == Twist::kWrong || (twist == Twist::kUnsteady && calls > 1))
      ours.window = 3;
    if (twist == Twist::kFaults) ours.out.stride <<= 20;
    return Repeat(ours, queue, /*backward=*/false);
  }

  absl::Status Run(const AttentionBackward& op,
                   const cuda::Queue& queue) override {
    return Repeat(op, queue, /*backward=*/true);
  }

  // The first two calls are compared, and the rest timed.
  template <typename Attention>
  absl::Status Repeat(const Attention& op, const cuda::Queue& queue,
                      bool backward) const {
    int runs = 1;
    if (calls > 2 && twist == Twist::kSlower) runs = 2;
    if (calls > 2 &&
        (twist == Twist::kFastest || (twist == Twist::kFaster && backward)))
      runs = 0;
    for (int i = 0; i < runs; ++i)
      RETURN_IF_ERROR(cuda::CreateBuiltinAttention()->Run(op, queue));
    return absl::OkStatus();
  }

  Twist twist;
  int& calls;
};

class AttentionChoice : public testing::Test {
 protected:
  AttentionChoice() {
    preparation_.keep = [this](const KernelChoices& choices) {
      kept_.push_back(choices);
      return absl::OkStatus();
    };
    preparation_.notify = [this](const std::string& text) {
      notices_.push_back(text);
    };
    preparation_.end_attempt = [this](const WorkerOutcome& outcome) {
      ended_ = outcome;
    };
  }

  // The candidates are named hopper, cudnn and third.
  absl::StatusOr<std::string> Choose(const std::vector<Twist>& twists,
                                     KernelChoices choices = {},
                                     const std::string& changes = "") {
    gpu_.reset();
    gpu_ = EmulatedGpu();
    calls_.assign(twists.size(), 0);
    notices_.clear();
    std::vector<cuda::AttentionCandidate> candidates;
    candidates.reserve(twists.size());
    for (size_t i = 0; i < twists.size(); ++i) {
      candidates.push_back(
          {.name = std::array{"hopper", "cudnn", "third"}.at(i),
           .create =
               [this, i, &twists](cuda::CudaDevice& /*device*/,
                                  const cuda::AttentionNeeds& needs) {
                 needs_ = needs;
                 return std::make_unique<TwistedEngine>(twists[i], calls_[i]);
               },
           .builds_on = i == 2 ? builds_on_ : ""});
    }
    preparation_.choices = std::move(choices);
    const std::string job =
        changes.starts_with("training")
            ? changes
            : "training {precision: PRECISION_BF16 micro_batch_size: 1} " +
                  changes;
    v1::ResolvedJob resolved = TinyGpuJob(family_, job);
    if (head_size_ > 0) resolved.mutable_shape()->set_head_size(head_size_);
    RETURN_IF_ERROR(ChooseAttention(resolved, *gpu_, candidates, preparation_));
    return preparation_.choices["attention"];
  }

  // -1 for the built-in one.
  int CandidateInUse(int64_t window = 0) {
    const std::vector<int> before = calls_;
    CheckScenarios({Attention(DType::kBF16, {1, 4, 1, 1, 8, window, 0})},
                   {gpu_.get()})
        .IgnoreError();
    const auto changed = std::ranges::mismatch(calls_, before).in1;
    return changed == calls_.end() ? -1
                                   : static_cast<int>(changed - calls_.begin());
  }

  std::string family_ = "llama";
  int head_size_ = 0;      // 0 for the family's.
  std::string builds_on_;  // The third candidate's.
  Preparation preparation_;
  std::vector<KernelChoices> kept_;
  std::vector<std::string> notices_;
  std::optional<WorkerOutcome> ended_;
  cuda::AttentionNeeds needs_;
  std::vector<int> calls_;
  std::unique_ptr<cuda::CudaDevice> gpu_;
};

TEST_F(AttentionChoice, ACandidateMustRunAgreeRepeatAndBeTheFastest) {
  EXPECT_EQ(ValueOf(Choose({Twist::kFaster, Twist::kFastest, Twist::kFaster})),
            "cudnn");
  EXPECT_EQ(CandidateInUse(), 1);
  EXPECT_THAT(notices_, IsEmpty());
  for (const Twist twist :
       {Twist::kSlower, Twist::kWrong, Twist::kUnsteady, Twist::kRefuses}) {
    EXPECT_EQ(ValueOf(Choose({twist})), "builtin");
    EXPECT_EQ(CandidateInUse(), -1);
    EXPECT_EQ(ValueOf(Choose({twist, Twist::kFaster})), "cudnn");
    EXPECT_OK(gpu_->health().status());
  }
}

TEST_F(AttentionChoice, AKeptOrForcedChoiceOutranksSpeedButNotAgreement) {
  const std::string forced = "tuning {attention: ATTENTION_HOPPER}";
  EXPECT_EQ(ValueOf(Choose({Twist::kSlower, Twist::kFastest},
                           {{"attention", "hopper"}})),
            "hopper");
  EXPECT_EQ(ValueOf(Choose({Twist::kWrong, Twist::kFaster},
                           {{"attention", "hopper"}})),
            "cudnn");
  EXPECT_THAT(notices_, ElementsAre(HasSubstr("differ in their rounding")));
  EXPECT_EQ(ValueOf(Choose({Twist::kFaster}, {{"attention", "builtin"}})),
            "builtin");
  EXPECT_EQ(
      ValueOf(Choose({Twist::kSlower}, {{"attention", "builtin"}}, forced)),
      "hopper");
  EXPECT_EQ(ValueOf(Choose({Twist::kFaster}, {},
                           "tuning {attention: ATTENTION_BUILTIN}")),
            "builtin");
  EXPECT_TRUE(FailsWith(Choose({Twist::kWrong}, {}, forced),
                        {"tuning.attention is hopper", "disagrees"}));
  EXPECT_TRUE(
      FailsWith(Choose({Twist::kUnsteady}, {}, forced), {"from run to run"}));
}

TEST_F(AttentionChoice, ASlowPathSaysSoInEveryAttempt) {
  ASSERT_OK(Choose({Twist::kSlower, Twist::kRefuses}));
  EXPECT_THAT(notices_, IsEmpty());
  ASSERT_OK(Choose({Twist::kWrong, Twist::kRefuses}));
  const auto slow = testing::AllOf(HasSubstr("slow for this GPU"),
                                   HasSubstr("Not cudnn: no such plan"));
  EXPECT_THAT(
      notices_,
      ElementsAre(HasSubstr("hopper attention engine is left out"), slow));
  ASSERT_OK(Choose({Twist::kFaster, Twist::kFaster}, preparation_.choices));
  EXPECT_THAT(notices_, ElementsAre(slow));
  ASSERT_OK(Choose({Twist::kFaster}, {{"attention", "builtin"}}));
  EXPECT_THAT(notices_, ElementsAre(HasSubstr("the job began without it")));
  ASSERT_OK(
      Choose({Twist::kFaster}, {}, "training {precision: PRECISION_FP32}"));
  EXPECT_THAT(notices_, ElementsAre(HasSubstr("without Tensor Cores")));
}

TEST_F(AttentionChoice, AfterAFaultOrACrashTheNextAttemptDoesWithoutTheEngine) {
  EXPECT_FALSE(Choose({Twist::kFaults, Twist::kFaster}).ok());
  ASSERT_TRUE(ended_.has_value());
  EXPECT_EQ(ended_->kind(), WorkerOutcome::INTERRUPTED);
  EXPECT_THAT(notices_, ElementsAre(HasSubstr("it faulted in its trial")));
  // As the folder was during the trial, and after it.
  const std::vector<KernelChoices> stored = kept_;
  ASSERT_EQ(stored.size(), 2);
  for (const KernelChoices& choices : stored) {
    EXPECT_EQ(ValueOf(Choose({Twist::kFaults, Twist::kFaster}, choices)),
              "cudnn");
    EXPECT_EQ(calls_[0], 0);
  }
}

TEST_F(AttentionChoice, AFaultOnAnotherRankIsItsNodes) {
  preparation_.decides = false;
  EXPECT_FALSE(Choose({Twist::kFaults}, {{"attention", "hopper"}}).ok());
  ASSERT_TRUE(ended_.has_value());
  EXPECT_EQ(ended_->kind(), WorkerOutcome::FAULTED);
  EXPECT_THAT(kept_, IsEmpty());
}

TEST_F(AttentionChoice, TheTrialHasTheJobsOwnDocuments) {
  ASSERT_OK(Choose({Twist::kFaster}));
  EXPECT_EQ(needs_.packed_documents, 0);
  // With documents of three tokens, a window of three is not wrong.
  for (int i = 0; i < 24; ++i) preparation_.packed_positions.push_back(i % 3);
  ASSERT_OK(Choose({Twist::kWrong}));
  EXPECT_EQ(needs_.packed_documents, 8);
  EXPECT_FALSE(preparation_.choices.contains("unusable hopper"));
}

TEST_F(AttentionChoice, ACandidateIsLeftOutWithTheOneThatItBuildsOn) {
  builds_on_ = "hopper";
  EXPECT_EQ(ValueOf(Choose({Twist::kSlower, Twist::kSlower, Twist::kFaster})),
            "third");
  EXPECT_EQ(ValueOf(Choose({Twist::kWrong, Twist::kSlower, Twist::kFaster})),
            "builtin");
  EXPECT_EQ(calls_[2], 0);
}

TEST_F(AttentionChoice, EachKindOfLayerHasAnEngineOfItsOwn) {
  family_ = "gpt_oss";
  const std::string full = "attention for heads of 8";
  const std::string windowed = full + " with a window";
  const auto expect_one_each = [&] {
    EXPECT_EQ(preparation_.choices[full], "cudnn");
    EXPECT_EQ(preparation_.choices[windowed], "hopper");
    EXPECT_EQ(CandidateInUse(), 1);
    EXPECT_EQ(CandidateInUse(/*window=*/2), 0);
  };
  ASSERT_OK(Choose({Twist::kFastest, Twist::kFaster},
                   {{"unusable hopper for heads of 8", "it hung"}}));
  expect_one_each();
  const std::vector<Twist> slow = {Twist::kSlower, Twist::kSlower};
  ASSERT_OK(Choose(slow, {{full, "cudnn"}, {windowed, "hopper"}}));
  expect_one_each();
  // An older output folder's one choice holds for both.
  EXPECT_EQ(ValueOf(Choose(slow, {{"attention", "cudnn"}})), "");
  EXPECT_EQ(preparation_.choices[full], "cudnn");
  EXPECT_EQ(preparation_.choices[windowed], "cudnn");
}

TEST_F(AttentionChoice, HeadsOf512FallBackOnThePlainKernels) {
  head_size_ = 512;
  const auto mmas = [&] {
    harness::StartCountingTraffic();
    EXPECT_OK(CheckScenarios({Attention(DType::kBF16, {1, 4, 1, 1, 512, 0, 0})},
                             {gpu_.get()}));
    return harness::StopCountingTraffic().mmas;
  };
  EXPECT_EQ(ValueOf(Choose({Twist::kFastest}, {},
                           "tuning {attention: ATTENTION_HOPPER}")),
            "builtin");
  EXPECT_GT(mmas(), 0);
  EXPECT_THAT(notices_, IsEmpty());
  // As the folder was during the trial.
  ASSERT_EQ(kept_.size(), 1);
  EXPECT_EQ(ValueOf(Choose({Twist::kFastest}, kept_[0])), "plain");
  EXPECT_EQ(mmas(), 0);
  EXPECT_THAT(notices_, ElementsAre(HasSubstr("without Tensor Cores")));
}

using FusionTrial = AttentionChoice;

TEST_F(FusionTrial, AFusedKernelThatIsWrongCostsTheFusionAndNotTheJob) {
  gpu_ = EmulatedGpu();
  const Scenario sound = RotatedHeadNorm(DType::kBF16, 8, 16);
  ASSERT_OK(TryFusedKernels({sound}, *gpu_, preparation_));
  EXPECT_TRUE(preparation_.may_fuse);
  // The reference runs it first, and then the GPU.
  const Scenario wrong = [runs = 0](Workbench& bench) mutable {
    bench.Run(Convert{.in = bench.Normal(DType::kF32, 1, 8),
                      .out = bench.Output(DType::kF32, 1, 8),
                      .scale = static_cast<float>(++runs)});
  };
  for (const Scenario& in_this_attempt : {wrong, sound}) {
    ASSERT_OK(TryFusedKernels({in_this_attempt}, *gpu_, preparation_));
    EXPECT_FALSE(std::exchange(preparation_.may_fuse, true));
  }
  EXPECT_THAT(notices_, ElementsAre(HasSubstr("runs without fusion")));
}

}  // namespace
}  // namespace lockstep
