// The step on emulated GPUs: its order, its graph, and what happens when a peer
// is lost.
#include <unistd.h>

#include "comm/gloo_communicator.h"
#include "comm/nccl_communicator.h"
#include "kernels/reference/reference_device.h"
#include "tests/cuda/emulated_gpu.h"
#include "tests/cuda/gpu_ranks.h"
#include "tests/worker/local_rendezvous.h"
#include "tests/worker/tiny_job.h"

namespace lockstep {
namespace {

using testing::DoubleNear;
using testing::Pointwise;

using GpuLayouts = testing::TestWithParam<std::string>;

INSTANTIATE_TEST_SUITE_P(Sharding, GpuLayouts,
                         testing::Values("NONE", "OPTIMIZER", "GRADIENTS",
                                         "WEIGHTS"),
                         [](const auto& test) { return test.param; });

TEST_P(GpuLayouts, FollowTheReferenceWithTheSameBitsGraphOrNot) {
  const Numbers want = RunOnReference("mistral");
  uint64_t seed = 0;
  for (const std::string layout :
       {"resources {workers: 2} tuning {bucket_mib: 0.001}",
        "resources {workers: 2} training {micro_batch_size: 1} tuning "
        "{bucket_mib: 0.02 recompute: RECOMPUTE_BLOCKS}",
        "resources {workers: 3} tuning {overlap: false}"}) {
    std::vector<Numbers> runs;
    for (const bool graph : {true, false}) {
      const std::string changes =
          fmt::format("{} tuning {{sharding: SHARDING_{} cuda_graph: {}}}",
                      layout, GetParam(), graph);
      for (const auto& rank :
           RunOnGpus(TinyGpuJob("mistral", changes), ++seed)) {
        ASSERT_OK(rank.status()) << changes;
        EXPECT_THAT(*rank, Pointwise(DoubleNear(1e-4), want)) << changes;
        runs.push_back(*rank);
      }
    }
    EXPECT_THAT(runs, testing::Each(runs[0])) << layout;
  }
}

TEST_P(GpuLayouts, NarrowGradientsStayClose) {
  const v1::ResolvedJob job = TinyGpuJob(
      "qwen3", fmt::format("resources {{workers: 2}} tuning {{sharding: "
                           "SHARDING_{} reduce_dtype: REDUCE_DTYPE_BF16}}",
                           GetParam()));
  EXPECT_THAT(ValueOf(RunOnGpus(job)[0]),
              Pointwise(DoubleNear(2e-2), RunOnReference("qwen3")));
}

TEST_P(GpuLayouts, SkipUntrainedTokensWithTheSameBitsGraphOrNot) {
  const Numbers want = RunOnReference("llama", Prompts::kUntold);
  std::vector<Numbers> runs;
  for (const bool graph : {true, false}) {
    const v1::ResolvedJob job = TinyGpuJob(
        "llama",
        fmt::format("resources {{workers: 2}} training {{micro_batch_size: 1}} "
                    "tuning {{sharding: SHARDING_{} cuda_graph: {}}}",
                    GetParam(), graph));
    for (const auto& rank : RunOnGpus(job, runs.size() + 1, Prompts::kTold))
      runs.push_back(ValueOf(rank));
  }
  EXPECT_THAT(runs[0], Pointwise(DoubleNear(1e-4), want));
  EXPECT_THAT(runs, testing::Each(runs[0]));
}

TEST(CpuStep, SkipsUntrainedTokensAndLearnsTheSame) {
  EXPECT_THAT(
      RunOnReference("gpt2", Prompts::kTold),
      Pointwise(DoubleNear(1e-5), RunOnReference("gpt2", Prompts::kUntold)));
}

// Between them, these have every place where FP8 meets another feature.
struct Fp8Case {
  std::string name;
  std::string family;
  std::string changes;
};

using Fp8Step = testing::TestWithParam<Fp8Case>;

INSTANTIATE_TEST_SUITE_P(
    Each, Fp8Step,
    testing::Values(
        Fp8Case{"unfused", "gpt2", "tuning {fusion: FUSION_NEVER}"},
        Fp8Case{"two_ranks", "qwen3",
                "resources {workers: 2} tuning {sharding: SHARDING_OPTIMIZER}"},
        Fp8Case{"compact_sharded", "mistral",
                "resources {workers: 2} optimizer {state: STATE_COMPACT} "
                "tuning {sharding: SHARDING_WEIGHTS}"},
        Fp8Case{
            "lora", "llama",
            R"(model {lora {rank: 3 targets: ["q_proj", "o_proj", "down_proj"]}})"},
        Fp8Case{"norms_after", "gemma3", ""},
        Fp8Case{"qlora", "mistral",
                "model {lora {rank: 4} quantize: QUANTIZE_NF4}"},
        Fp8Case{
            "frozen", "qwen2",
            R"(model {freeze: ["*k_proj*", "*gate_proj*", "*down_proj*"]})"}),
    [](const auto& test) { return test.param.name; });

TEST_P(Fp8Step, StaysNearBf16AndNoTuningChangesABit) {
  const auto run = [&](v1::TrainingSpec::Precision precision,
                       const std::string& tuning) {
    v1::ResolvedJob job = TinyGpuJob(
        GetParam().family,
        fmt::format("{} data {{sequence_length: 16}} training {{precision: "
                    "PRECISION_BF16 micro_batch_size: 1}} tuning {{{}}}",
                    GetParam().changes, tuning));
    job.mutable_shape()->set_mlp_width(48);
    job.mutable_spec()->mutable_training()->set_precision(precision);
    return ValueOf(RunOnGpus(job, tuning.size(), Prompts::kTold)[0]);
  };
  const Numbers in_bf16 = run(v1::TrainingSpec::PRECISION_BF16, "");
  const Numbers in_fp8 = run(v1::TrainingSpec::PRECISION_FP8, "");
  EXPECT_NE(in_fp8, in_bf16);
  for (size_t i = 0; i < in_fp8.size(); ++i)
    EXPECT_NEAR(in_fp8[i] / in_bf16[i], 1, 0.06) << i;
  for (const char* tuning :
       {"recompute: RECOMPUTE_ACTIVATIONS cuda_graph: false",
        "recompute: RECOMPUTE_MLP", "recompute: RECOMPUTE_BLOCKS"})
    EXPECT_EQ(run(v1::TrainingSpec::PRECISION_FP8, tuning), in_fp8) << tuning;
}

TEST(GpuStep, APeersDeathEndsItAndFreesEverything) {
  for (const bool graph : {true, false}) {
    const v1::ResolvedJob job = TinyGpuJob(
        "gpt2",
        fmt::format("resources {{workers: 2}} tuning {{cuda_graph: {}}}",
                    graph));
    const auto ranks = OnGpuRanks(
        2, 1, [&](cuda::CudaDevice& gpu, int rank, Rendezvous& rendezvous) {
          const auto nccl =
              ValueOf(ConnectNccl(gpu, {.rank = rank, .size = 2}, rendezvous));
          return RunShortJob(job, gpu, *nccl, [&](int step, const auto& run) {
            if (rank == 1 && step == 3) _exit(1);
            run();
          });
        });
    EXPECT_TRUE(absl::IsUnavailable(ranks[0].status())) << ranks[0].status();
    EXPECT_TRUE(FailsWith(ranks[0], {"Lost contact"}));
  }
}

constexpr const char* kBalanced = "training {router_balance: 0.1}";

TEST(GpuStep, ExpertsFollowTheReferenceWithTheSameBitsGraphOrNot) {
  uint64_t seed = 0;
  for (const auto& [family, changes] :
       {std::pair{"qwen3_moe", "tuning {sharding: SHARDING_WEIGHTS}"},
        {"mixtral", "training {micro_batch_size: 1}"},
        {"qwen3_5_moe_text", "tuning {sharding: SHARDING_GRADIENTS}"},
        {"gpt_oss",
         "model {lora {rank: 4}} tuning {recompute: RECOMPUTE_MLP}"}}) {
    LocalRendezvous unused;
    const std::string job = fmt::format("{} {}", kBalanced, changes);
    const Numbers want = ValueOf(RunShortJob(
        TinyJob(
            family,
            job + " training {global_batch_size: 3 precision: PRECISION_FP32}"),
        *CreateReferenceDevice(), *ValueOf(ConnectGloo({}, unused))));
    std::vector<Numbers> runs;
    for (const bool graph : {true, false}) {
      const std::string layout = fmt::format(
          "{} resources {{workers: 2}} tuning {{cuda_graph: {}}}", job, graph);
      for (const auto& rank : RunOnGpus(TinyGpuJob(family, layout), ++seed))
        runs.push_back(ValueOf(rank));
    }
    EXPECT_THAT(runs[0], Pointwise(DoubleNear(1e-4), want)) << family;
    EXPECT_THAT(runs, testing::Each(runs[0])) << family;
  }
}

TEST(GpuStep, IsOneLaunchAndOneWaitFromTheFirstOn) {
  for (const auto& kind : {std::pair{"gpt2", true},
                           {"gpt2", false},
                           {"qwen3_moe", true},
                           {"mixtral", true},
                           {"gpt_oss", true}}) {
    const std::string family = kind.first;
    const bool graph = kind.second;
    const v1::ResolvedJob job = TinyGpuJob(
        family, fmt::format("resources {{workers: 2}} tuning {{cuda_graph: {} "
                            "sharding: SHARDING_GRADIENTS}} {}",
                            graph, family == "gpt2" ? "" : kBalanced));
    const auto check = [&](int step, const std::function<void()>& run) {
      harness::ResetCalls();
      run();
      const harness::CallCounts calls = harness::Calls();
      EXPECT_EQ(calls.polled_waits, 1);
      EXPECT_EQ(calls.host_synchronizations + calls.allocations, 0);
      if (step == 4) return;  // The short one has shapes of its own.
      EXPECT_EQ(calls.heuristic_queries, 0);
      EXPECT_EQ(calls.graph_launches, graph ? 1 : 0);
      EXPECT_EQ(calls.kernel_launches + calls.matmuls + calls.collectives == 0,
                graph);
    };
    for (const auto& rank : OnGpuRanks(
             2, 1, [&](cuda::CudaDevice&gpu, int index, Rendezvous&rendezvous) {
               const auto nccl = ValueOf(
                   ConnectNccl(gpu, {.rank = index, .size = 2}, rendezvous));
               return RunShortJob(job, gpu, *nccl, check);
             })) {
      EXPECT_OK(rank.status());
    }
  }
}

TEST(CudaDevice, RunningOutOfMemorySaysWhatToDoAndDoesNotStick) {
  const auto gpu = EmulatedGpu();
  EXPECT_TRUE(FailsWith(gpu->Allocate(int64_t{100} << 30),
                        {"100 GiB", gpu->uuid(), "micro_batch_size"}));
  EXPECT_OK(gpu->Allocate(1024).status());
}

TEST(CudaDevice, AFailureSticksOnEveryStream) {
  const auto gpu = EmulatedGpu();
  const auto first = gpu->CreateStream(StreamRole::kCompute);
  const auto second = gpu->CreateStream(StreamRole::kCommunication);
  first->Call([] { return absl::UnavailableError("peer lost"); });
  first->Call([] {
    ADD_FAILURE() << "later work ran";
    return absl::OkStatus();
  });
  EXPECT_TRUE(FailsWith(first->Synchronize(), {"peer lost"}));
  EXPECT_TRUE(FailsWith(second->Synchronize(), {"peer lost"}));
}

}  // namespace
}  // namespace lockstep
