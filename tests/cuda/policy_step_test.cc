// A policy's step on two emulated GPUs.
#include "comm/nccl_communicator.h"
#include "kernels/reference/reference_device.h"
#include "tests/cuda/emulated_gpu.h"
#include "tests/cuda/gpu_ranks.h"
#include "tests/worker/rollout_steps.h"
#include "worker/engine/dry_run.h"

namespace lockstep {
namespace {

// Each rank's numbers, and last of all how many steps it replayed.
std::vector<Numbers> TrainPolicyOnGpus(const std::string& tuning, int rows) {
  const v1::ResolvedJob job =
      AsPolicyJob(TinyGpuJob("llama",
                             "data {sequence_length: 8} resources {workers: 2} "
                             "training {micro_batch_size: 2} tuning {" +
                                 tuning + "}"),
                  rows);
  std::vector<Numbers> ranks;
  for (const auto& rank :
       OnGpuRanks(2, rows,
                  [&](cuda::CudaDevice&gpu, int index, Rendezvous&rendezvous) {
                    const auto nccl = ValueOf(ConnectNccl(
                        gpu, {.rank = index, .size = 2}, rendezvous));
                    harness::ResetCalls();
                    Numbers numbers = ValueOf(TrainOnRollouts(job, gpu, *nccl));
                    numbers.push_back(
                        static_cast<double>(harness::Calls().graph_launches));
                    return numbers;
                  }))
    ranks.push_back(ValueOf(rank));
  return ranks;
}

TEST(PolicyStep, FollowsTheReferenceAsAGraphOrInParts) {
  AbsentPeers nobody(0, 1);
  const Numbers want = ValueOf(TrainOnRollouts(
      AsPolicyJob(
          TinyJob(
              "llama",
              "data {sequence_length: 8} training {precision: PRECISION_FP32}"),
          7),
      *CreateReferenceDevice(), nobody));
  std::vector<Numbers> runs;
  for (const auto& [tuning, rows, replays] :
       {std::tuple{"sharding: SHARDING_OPTIMIZER", 4, 2},
        {"sharding: SHARDING_OPTIMIZER cuda_graph: false", 4, 0},
        {"sharding: SHARDING_WEIGHTS", 2, 0}}) {
    std::vector<Numbers> ranks = TrainPolicyOnGpus(tuning, rows);
    EXPECT_EQ(ranks[0], ranks[1]) << tuning;
    EXPECT_EQ(ranks[0].back(), replays) << tuning;
    ranks[0].pop_back();
    EXPECT_THAT(ranks[0], testing::Pointwise(testing::DoubleNear(1e-4), want))
        << tuning;
    runs.push_back(ranks[0]);
  }
  EXPECT_EQ(runs[0], runs[1]);
}

}  // namespace
}  // namespace lockstep
