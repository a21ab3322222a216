// Emulated GPUs that share each sequence.
#include <unistd.h>

#include "kernels/reference/reference_device.h"
#include "tests/cuda/emulated_gpu.h"
#include "tests/cuda/gpu_ranks.h"
#include "tests/worker/document_steps.h"
#include "worker/engine/dry_run.h"

namespace lockstep {
namespace {

v1::ResolvedJob OnReference(v1::ResolvedJob job) {
  job.mutable_spec()->mutable_resources()->set_device(
      v1::ResourcesSpec::DEVICE_CPU);
  return job;
}

TEST(SplitGpuStep, FollowsTheReferenceWithTheSameBitsGraphOrNot) {
  const std::string common =
      "data {sequence_length: 19} training {router_balance: 0.1} ";
  AbsentPeers nobody(0, 1);
  const Numbers want =
      ValueOf(TrainOnDocuments(OnReference(TinyGpuJob("gpt_oss", common)),
                               *CreateReferenceDevice(), nobody));
  uint64_t seed = 0;
  for (const auto& [workers, sharding] :
       {std::pair{2, "GRADIENTS"}, {4, "OPTIMIZER"}}) {
    std::vector<Numbers> runs;
    for (const bool graph : {true, false}) {
      const v1::ResolvedJob job = TinyGpuJob(
          "gpt_oss",
          fmt::format("{} resources {{workers: {}}} training "
                      "{{micro_batch_size: 2}} tuning {{context_parallel: 2 "
                      "shard_group: 4 sharding: SHARDING_{} cuda_graph: {}}}",
                      common, workers, sharding, graph));
      for (const auto& rank :
           OnNcclRanks(workers, ++seed, [&](Device&gpu, Communicator&nccl) {
             return TrainOnDocuments(job, gpu, nccl);
           }))
        runs.push_back(ValueOf(rank));
    }
    EXPECT_THAT(runs[0], testing::Pointwise(testing::DoubleNear(2e-4), want));
    EXPECT_THAT(runs, testing::Each(runs[0]));
  }
}

// FP8 pads its parts of 24 tokens to 32.
TEST(SplitGpuStep, IsOneLaunchInFp8WithShardedWeights) {
  const auto job_on = [](const std::string& layout) {
    v1::ResolvedJob job =
        TinyGpuJob("llama", "data {sequence_length: 48} " + layout);
    job.mutable_shape()->set_mlp_width(48);
    return job;
  };
  AbsentPeers nobody(0, 1);
  const Numbers want = ValueOf(
      RunShortJob(OnReference(job_on("")), *CreateReferenceDevice(), nobody));
  v1::ResolvedJob job = job_on(
      "resources {workers: 2} tuning {context_parallel: 2 sharding: "
      "SHARDING_WEIGHTS}");
  job.mutable_spec()->mutable_training()->set_precision(
      v1::TrainingSpec::PRECISION_FP8);
  for (const auto& rank : RunOnGpusAsAGraph(job))
    EXPECT_THAT(ValueOf(rank),
                testing::Pointwise(testing::DoubleNear(0.05), want));
}

TEST(SplitGpuStep, FailsWhenTheOtherPartsWorkerDies) {
  const v1::ResolvedJob job = TinyGpuJob(
      "llama", "resources {workers: 2} tuning {context_parallel: 2}");
  const auto ranks = OnNcclRanks(2, 1, [&](Device& gpu, Communicator& nccl) {
    return RunShortJob(job, gpu, nccl, [&](int step, const auto& run) {
      if (step == 2 && nccl.rank() == 1) _exit(0);
      run();
    });
  });
  EXPECT_TRUE(absl::IsUnavailable(ranks[0].status())) << ranks[0].status();
  EXPECT_TRUE(FailsWith(ranks[0], {"Lost contact"}));
}

}  // namespace
}  // namespace lockstep
