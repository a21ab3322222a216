// How a job picks its matmuls, checks them, and keeps the picks.
#include "worker/cuda/matmul_choice.h"

#include <google/protobuf/text_format.h>

#include "tests/cuda/emulated_gpu.h"
#include "tests/cuda/gpu_ranks.h"
#include "tests/support/files.h"
#include "worker/cuda/stale_choices.h"
#include "worker/engine/dry_run.h"
#include "worker/self_test.h"

namespace lockstep {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// As the back end does it.
absl::Status PickMatMuls(const v1::ResolvedJob& job, cuda::CudaDevice& gpu,
                         Preparation& preparation) {
  gpu.matmul().AllowHopper(true);
  CheckedMatMuls checked(gpu, preparation.notify);
  return ChooseMatMuls(job, gpu, checked, preparation);
}

// What a step without a graph asks of cuBLASLt, after the choice.
harness::CallCounts CallsOfAStep(const std::string& fastest,
                                 Preparation& preparation,
                                 const std::string& changes = "") {
  const ScopedVariable three("LOCKSTEP_HARNESS_FASTEST_ALGORITHM", fastest);
  const auto gpu = EmulatedGpu();
  const v1::ResolvedJob job =
      TinyGpuJob("qwen2", "tuning {cuda_graph: false} " + changes);
  EXPECT_OK(PickMatMuls(job, *gpu, preparation));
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

TEST(MatMulChoice, EveryMatMulOfAStepTakesTheFastestAlgorithmAndKeepsIt) {
  for (const std::string layout :
       {"",
        "resources {workers: 2} training {micro_batch_size: 1} tuning "
        "{sharding: SHARDING_OPTIMIZER}"}) {
    Preparation preparation;
    const harness::CallCounts first = CallsOfAStep("2", preparation, layout);
    EXPECT_EQ(first.matmuls_by_algorithm[2], first.matmuls);
    preparation.choices = ValueOf(ParseKernelChoices(
        FormatKernelChoices(preparation.choices), "choices"));
    EXPECT_EQ(CallsOfAStep("1", preparation, layout).matmuls_by_algorithm[2],
              first.matmuls);
  }
}

TEST(MatMulChoice, OtherRanksAndUnmeasuredJobsTimeNothing) {
  Preparation follower{.decides = false};
  Preparation unmeasured;
  for (const harness::CallCounts& calls :
       {CallsOfAStep("2", follower),
        CallsOfAStep("2", unmeasured, "tuning {measure_matmuls: false}")})
    EXPECT_EQ(calls.matmuls_by_algorithm[0], calls.matmuls);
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
  EXPECT_EQ(calls.matmuls_by_algorithm[2], calls.matmuls);
  EXPECT_TRUE(FailsWith(ParseKernelChoices("format_version=3\n", "out/choices"),
                        {"out/choices", "Upgrade"}));
  EXPECT_TRUE(FailsWith(
      ParseKernelChoices("attention=builtin\r\n\r\nhopper", "out/choices"),
      {"out/choices:3", "KEY=VALUE"}));
}

// RunShortJob with its own batches, on a GPU whose matmuls were picked first.
class CheckedJob : public testing::Test {
 protected:
  CheckedJob() {
    preparation_.training_batch_sizes = {3, 1};
    preparation_.validation_batch_sizes = {3};
    preparation_.notify = [this](const std::string& text) {
      notices_.push_back(text);
    };
  }

  // Its MLP is wide enough for the Hopper matmul's alignment.
  static v1::ResolvedJob GatedJob(const std::string& changes) {
    v1::ResolvedJob job =
        TinyGpuJob("qwen2", "training {precision: PRECISION_BF16}");
    job.mutable_shape()->set_mlp_width(48);
    EXPECT_TRUE(google::protobuf::TextFormat::MergeFromString(
        changes, job.mutable_spec()));
    return job;
  }

  absl::StatusOr<Numbers> Train(const v1::ResolvedJob& job,
                                Prompts prompts = Prompts::kNone) {
    notices_.clear();
    const auto gpu = EmulatedGpu();
    RETURN_IF_ERROR(PickMatMuls(job, *gpu, preparation_));
    harness::ResetCalls();
    AbsentPeers peers(0, job.spec().resources().workers());
    return RunShortJob(job, *gpu, peers, {}, prompts);
  }

  std::vector<std::string> GatedPicks() const {
    std::vector<std::string> picks;
    for (const auto& [key, value] : preparation_.choices) {
      if (key.find("SwiGLU") != std::string::npos) picks.push_back(value);
    }
    return picks;
  }

  Preparation preparation_;
  std::vector<std::string> notices_;
};

// A kind that was not checked would be new to cuBLASLt.
TEST_F(CheckedJob, EveryKindThatRunsHasBeenChecked) {
  preparation_.packed_positions = {0};
  for (const char* layout :
       {"",
        "training {micro_batch_size: 2} resources {workers: 2} tuning "
        "{sharding: SHARDING_WEIGHTS}"}) {
    ASSERT_OK(Train(TinyGpuJob("gpt2", layout), Prompts::kTold));
    EXPECT_EQ(harness::Calls().heuristic_queries, 0) << layout;
  }
}

TEST_F(CheckedJob, AnAlgorithmThatDropsTheLastTileOfKCostsAWarningAndNoBit) {
  for (const std::string changes : {"", "training {precision: PRECISION_FP32}",
                                    "optimizer {state: STATE_COMPACT}",
                                    "tuning {measure_matmuls: false}"}) {
    const v1::ResolvedJob job = GatedJob(changes);
    preparation_.choices.clear();
    const Numbers sound = ValueOf(Train(job));
    EXPECT_THAT(notices_, IsEmpty());
    // It is also the fastest.
    const ScopedVariable fastest("LOCKSTEP_HARNESS_FASTEST_ALGORITHM", "0");
    const ScopedVariable faulty("LOCKSTEP_HARNESS_SHORT_ALGORITHM", "0");
    AbsentPeers alone(0, 1);
    EXPECT_NE(ValueOf(RunShortJob(job, *EmulatedGpu(), alone)), sound);
    // With the picks that it has stored, and with none.
    for (int attempt = 0; attempt < 2; ++attempt) {
      EXPECT_EQ(ValueOf(Train(job)), sound) << changes;
      EXPECT_THAT(notices_, ElementsAre(HasSubstr("failed its check")));
      preparation_.choices.clear();
    }
  }
}

TEST_F(CheckedJob, OnlyAMatMulWithNoRightAlgorithmEndsIt) {
  const ScopedVariable faulty("LOCKSTEP_HARNESS_SHORT_ALGORITHM", "0");
  EXPECT_TRUE(FailsWith(Train(GatedJob("")),
                        {"None of cuBLASLt", "should be", "another version"}));

  // The self-test's matmuls have a partial tile too.
  const ScopedVariable three("LOCKSTEP_HARNESS_FASTEST_ALGORITHM", "0");
  v1::ResolvedJob job = GatedJob("");
  job.mutable_shape()->set_width(40);
  const auto gpu = EmulatedGpu();
  EXPECT_TRUE(FailsWith(CheckKernelsOf(job, *gpu), {"MatMul"}));
  const CheckedMatMuls checked(*gpu, preparation_.notify);
  EXPECT_OK(CheckKernelsOf(job, *gpu));
}

TEST_F(CheckedJob, TheHopperMatMulIsUsedWhereItIsFasterAndChangesOnlyRounding) {
  const std::string fp8 =
      "training {precision: PRECISION_FP8} data {sequence_length: 32} ";
  for (const std::string& changes :
       {std::string(), std::string("tuning {recompute: RECOMPUTE_MLP}"), fp8,
        fp8 + "tuning {recompute: RECOMPUTE_BLOCKS}"}) {
    SCOPED_TRACE(changes);
    preparation_.choices.clear();
    const Numbers fused = ValueOf(Train(GatedJob(changes)));
    EXPECT_THAT(GatedPicks(), testing::AllOf(testing::SizeIs(testing::Ge(2)),
                                             testing::Each("1")));
    EXPECT_THAT(notices_, IsEmpty());
    EXPECT_THAT(fused, testing::Pointwise(
                           testing::DoubleNear(1e-3),
                           ValueOf(Train(GatedJob(
                               changes + " tuning {fusion: FUSION_NEVER}")))));
  }
  preparation_.choices.clear();
  const ScopedVariable slow("LOCKSTEP_HARNESS_WGMMA", "slow");
  ASSERT_OK(Train(GatedJob("")));
  EXPECT_THAT(GatedPicks(), ElementsAre("0", "0"));
}

TEST_F(CheckedJob, AWrongHopperMatMulIsLeftOutEvenOnceItWasPicked) {
  const Numbers apart =
      ValueOf(Train(GatedJob("tuning {fusion: FUSION_NEVER}")));
  ASSERT_OK(Train(GatedJob("")));
  const ScopedVariable wrong("LOCKSTEP_HARNESS_WGMMA", "wrong");
  EXPECT_EQ(ValueOf(Train(GatedJob(""))), apart);
  EXPECT_THAT(notices_, ElementsAre(HasSubstr("Hopper matmul is left out")));
  EXPECT_EQ(ValueOf(Train(GatedJob("tuning {fusion: FUSION_ALWAYS}"))), apart);
}

TEST_F(CheckedJob, PicksDoNotOutliveTheirLibrary) {
  std::string cudnn_version = "9.18.1";
  const auto kept_after_restart = [&] {
    notices_.clear();
    preparation_.choices.insert({{"matmul NN", "2"},
                                 {"attention", "hopper"},
                                 {"unusable cudnn", "it was too old"}});
    ForgetStaleChoices(*EmulatedGpu(), cudnn_version, preparation_);
    std::vector<std::string> kept;
    for (const char* key : {"matmul NN", "attention", "unusable cudnn"}) {
      if (preparation_.choices.contains(key)) kept.emplace_back(key);
    }
    return kept;
  };
  // The last release recorded no versions, and its jobs keep their picks.
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_THAT(kept_after_restart(), testing::SizeIs(3));
    EXPECT_THAT(notices_, IsEmpty());
  }
  const ScopedVariable upgraded("LOCKSTEP_HARNESS_CUBLAS_VERSION", "130402");
  EXPECT_THAT(kept_after_restart(), ElementsAre("attention", "unusable cudnn"));
  EXPECT_THAT(notices_, ElementsAre(HasSubstr("now with 13.4.2")));
  cudnn_version = "9.29.0";
  EXPECT_THAT(kept_after_restart(), ElementsAre("matmul NN"));
  EXPECT_THAT(notices_,
              ElementsAre(HasSubstr("cudnn 9.18.1, and now with 9.29.0")));
}

}  // namespace
}  // namespace lockstep
