// How a job picks its attention engine and its matmuls, and keeps the picks.
#include "kernels/selftest/scenarios.h"
#include "tests/cuda/emulated_gpu.h"
#include "tests/cuda/gpu_ranks.h"
#include "tests/support/files.h"
#include "worker/cuda/attention_choice.h"
#include "worker/cuda/matmul_choice.h"
#include "worker/engine/dry_run.h"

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

  // The rivals are named hopper, cudnn and third.
  absl::StatusOr<std::string> Choose(const std::vector<Twist>& twists,
                                     KernelChoices choices = {},
                                     const std::string& changes = "") {
    gpu_.reset();
    gpu_ = EmulatedGpu();
    calls_.assign(twists.size(), 0);
    notices_.clear();
    std::vector<cuda::AttentionRival> rivals;
    rivals.reserve(twists.size());
    for (size_t i = 0; i < twists.size(); ++i) {
      rivals.push_back(
          {.name = std::array{"hopper", "cudnn", "third"}.at(i),
           .create = [this, i, &twists](cuda::CudaDevice& /*device*/,
                                        const cuda::AttentionNeeds& needs) {
             needs_ = needs;
             return std::make_unique<TwistedEngine>(twists[i], calls_[i]);
           }});
    }
    preparation_.choices = std::move(choices);
    const std::string job =
        changes.starts_with("training")
            ? changes
            : "training {precision: PRECISION_BF16 micro_batch_size: 1} " +
                  changes;
    RETURN_IF_ERROR(
        ChooseAttention(TinyGpuJob("llama", job), *gpu_, rivals, preparation_));
    return preparation_.choices["attention"];
  }

  // -1 for the built-in one.
  int RivalInUse() {
    const std::vector<int> before = calls_;
    CheckScenarios({Attention(DType::kBF16, {1, 4, 1, 1, 8, 0, 0})},
                   {gpu_.get()})
        .IgnoreError();
    const auto changed = std::ranges::mismatch(calls_, before).in1;
    return changed == calls_.end() ? -1
                                   : static_cast<int>(changed - calls_.begin());
  }

  Preparation preparation_;
  std::vector<KernelChoices> kept_;
  std::vector<std::string> notices_;
  std::optional<WorkerOutcome> ended_;
  cuda::AttentionNeeds needs_;
  std::vector<int> calls_;
  std::unique_ptr<cuda::CudaDevice> gpu_;
};

TEST_F(AttentionChoice, ARivalMustRunAgreeRepeatAndBeTheFastest) {
  EXPECT_EQ(ValueOf(Choose({Twist::kFaster, Twist::kFastest, Twist::kFaster})),
            "cudnn");
  EXPECT_EQ(RivalInUse(), 1);
  EXPECT_THAT(notices_, IsEmpty());
  for (const Twist twist :
       {Twist::kSlower, Twist::kWrong, Twist::kUnsteady, Twist::kRefuses}) {
    EXPECT_EQ(ValueOf(Choose({twist})), "builtin");
    EXPECT_EQ(RivalInUse(), -1);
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

// What a step without a graph asks of cuBLASLt, after the choice.
harness::CallCounts CallsOfAStep(const std::string& fastest,
                                 Preparation& preparation,
                                 const std::string& changes = "") {
  const ScopedVariable offers("LOCKSTEP_HARNESS_FASTEST_OFFER", fastest);
  const auto gpu = EmulatedGpu();
  const v1::ResolvedJob job =
      TinyGpuJob("qwen2", "tuning {cuda_graph: false} " + changes);
  EXPECT_OK(ChooseMatMuls(job, *gpu, preparation));
  harness::CallCounts calls;
  AbsentPeers peers(0, job.spec().resources().workers());
  EXPECT_OK(RunShortJob(job, *gpu, peers, [&](int step, const auto& run) {
    harness::ResetCalls();
    run();
    if (step == 1) calls = harness::Calls();
  }));
  EXPECT_EQ(calls.heuristic_queries, 0);
  EXPECT_GT(calls.matmuls, 0);
  return calls;
}

TEST(MatMulChoice, EveryMatMulOfAStepTakesTheFastestOfferAndKeepsIt) {
  for (const std::string layout :
       {"",
        "resources {workers: 2} training {micro_batch_size: 1} tuning "
        "{sharding: SHARDING_OPTIMIZER}"}) {
    Preparation preparation;
    const harness::CallCounts first = CallsOfAStep("2", preparation, layout);
    EXPECT_EQ(first.matmuls_by_offer[2], first.matmuls);
    preparation.choices = ValueOf(ParseKernelChoices(
        FormatKernelChoices(preparation.choices), "choices"));
    EXPECT_EQ(CallsOfAStep("1", preparation, layout).matmuls_by_offer[2],
              first.matmuls);
  }
}

TEST(MatMulChoice, OtherRanksAndUnmeasuredJobsTimeNothing) {
  Preparation follower{.decides = false};
  Preparation unmeasured;
  for (const harness::CallCounts& calls :
       {CallsOfAStep("2", follower),
        CallsOfAStep("2", unmeasured, "tuning {measure_matmuls: false}")})
    EXPECT_EQ(calls.matmuls_by_offer[0], calls.matmuls);
  EXPECT_THAT(follower.choices, IsEmpty());
  EXPECT_THAT(unmeasured.choices, IsEmpty());
}

TEST(MatMulChoice, OnlyPassesThatOverlapACollectiveLeaveItMultiprocessors) {
  const auto share_on_fewer = [](const std::string& tuning) {
    Preparation preparation;
    const harness::CallCounts calls = CallsOfAStep(
        "", preparation,
        "resources {workers: 2} training {micro_batch_size: 1} tuning {" +
            tuning + "}");
    return static_cast<double>(calls.matmuls_on_fewer_sms) /
           static_cast<double>(calls.matmuls);
  };
  // Two passes, of which backward has about two thirds of the matmuls.
  EXPECT_EQ(share_on_fewer("overlap: false"), 0);
  EXPECT_NEAR(share_on_fewer("sharding: SHARDING_NONE"), 2 / 6.0, 0.05);
  EXPECT_NEAR(share_on_fewer("sharding: SHARDING_OPTIMIZER"), 3 / 6.0, 0.05);
  EXPECT_NEAR(share_on_fewer("sharding: SHARDING_GRADIENTS"), 5 / 6.0, 0.05);
}

TEST(KernelChoicesFile, EachReleasedVersionIsRead) {
  const auto stored = [](const std::string& name) {
    return ValueOf(
        ParseKernelChoices(Contents(SourcePath("tests/stored/" + name)), name));
  };
  EXPECT_EQ(stored("kernel-choices-v1.txt"),
            (KernelChoices{{"attention", "cudnn"}}));
  KernelChoices second = stored("kernel-choices-v2.txt");
  EXPECT_EQ(second["attention"], "hopper");
  // Its keys are still those of today's matmuls.
  Preparation preparation{.choices = second};
  const harness::CallCounts calls =
      CallsOfAStep("1", preparation, "tuning {fusion: FUSION_NEVER}");
  EXPECT_EQ(calls.matmuls_by_offer[2], calls.matmuls);
  EXPECT_TRUE(FailsWith(ParseKernelChoices("format_version=3\n", "out/choices"),
                        {"out/choices", "Upgrade"}));
  EXPECT_TRUE(FailsWith(
      ParseKernelChoices("attention=builtin\r\n\r\nhopper", "out/choices"),
      {"out/choices:3", "KEY=VALUE"}));
}

}  // namespace
}  // namespace lockstep
