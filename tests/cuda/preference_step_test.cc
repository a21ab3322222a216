// Steps on pairs, which fill other rows in each step, on emulated GPUs.
#include <google/protobuf/text_format.h>

#include "base/random.h"
#include "comm/nccl_communicator.h"
#include "data/batch_packer.h"
#include "kernels/reference/reference_device.h"
#include "tests/cuda/emulated_gpu.h"
#include "tests/cuda/gpu_ranks.h"
#include "worker/engine/dry_run.h"

namespace lockstep {
namespace {

constexpr int kPairSteps = 8;

v1::ResolvedJob PairJob(int pairs, const std::string& changes) {
  v1::ResolvedJob job = TinyGpuJob("llama", "data {sequence_length: 8}");
  v1::TrainingSpec& training = *job.mutable_spec()->mutable_training();
  training.set_objective(v1::TrainingSpec::OBJECTIVE_DPO);
  training.mutable_dpo()->set_beta(0.2);
  training.set_global_batch_size(pairs);
  v1::JobSpec more;
  EXPECT_TRUE(google::protobuf::TextFormat::MergeFromString(changes, &more));
  job.mutable_spec()->MergeFrom(more);
  job.mutable_shape()->set_mlp_width(48);
  return job;
}

// The same pairs on any number of workers. Each fills from a quarter of a row
// to all of it, and the fourth step has only one.
Batch RandomPairs(const v1::ResolvedJob& job, int step, int rank,
                  const SequenceArrays& out) {
  const Workload work = WorkloadOf(job.spec());
  const int pairs = step == 4 ? 1 : job.spec().training().global_batch_size();
  const ReferenceGaps none;
  std::vector<StepSequence> sequences;
  Random random(step);
  for (int pair = 0; pair < pairs; ++pair) {
    std::vector<MarkedToken> stored;
    const int64_t prompt = random.Between(1, 5);
    for (int answer = 0; answer < 2; ++answer) {
      const int64_t size = prompt + random.Between(1, 3);
      for (int64_t i = 0; i < size; ++i) {
        stored.push_back(static_cast<MarkedToken>(random.Between(1, 255)) |
                         (i == 0 ? kStartsDocument : 0) |
                         (i >= prompt ? kTrained : 0));
      }
    }
    sequences.push_back(StepSequence::Of(std::move(stored)));
  }
  Batch batch = PackBatch(sequences,
                          {.row_length = work.sequence_length,
                           .reference_gaps = &none,
                           .rank = rank,
                           .workers = work.workers},
                          out);
  for (PreferencePair& pair : batch.pairs)
    pair.reference_gap = static_cast<float>(pair.index % 3);
  return batch;
}

// Each step's metrics and then an evaluation's, and last of all how many steps
// were replayed.
absl::StatusOr<Numbers> TrainOnPairs(const v1::ResolvedJob& job, Device& device,
                                     Communicator& communicator) {
  ASSIGN_OR_RETURN(
      const auto trainer,
      Trainer::Create(job, device, communicator, [] { return false; }));
  RETURN_IF_ERROR(trainer->Load(RandomParameters(1), {}));
  const int64_t tokens = trainer->batch_tokens();
  ASSIGN_OR_RETURN(const Memory staging,
                   device.AllocateStaging(3 * tokens * sizeof(int32_t)));
  Numbers numbers;
  double replays = 0;
  for (int step = 1; step <= kPairSteps; ++step) {
    const Batch batch =
        RandomPairs(job, step, communicator.rank(),
                    SequenceArrays::Over(
                        reinterpret_cast<int32_t*>(staging.get()), tokens));
    harness::ResetCalls();
    ASSIGN_OR_RETURN(const StepResult result, trainer->Step(batch, 2e-3));
    replays += static_cast<double>(harness::Calls().graph_launches);
    numbers.insert(numbers.end(), {result.loss, result.grad_norm,
                                   result.metrics.reward_margin(),
                                   result.metrics.reward_accuracy()});
    if (step != 6) continue;
    ASSIGN_OR_RETURN(const StepTotals scored, trainer->Evaluate(batch));
    numbers.push_back(
        trainer->objective().MeanLoss(scored, LossCounts::Of(batch)));
  }
  numbers.push_back(replays);
  RETURN_IF_ERROR(trainer->exchange().Barrier());
  return numbers;
}

struct PairCase {
  std::string name;
  int pairs;
  std::string changes;
  double tolerance = 1e-4;
  std::string objective;  // Keys of `training`.
};

using PairStep = testing::TestWithParam<PairCase>;

INSTANTIATE_TEST_SUITE_P(
    Each, PairStep,
    testing::Values(
        PairCase{"rounded_rows", 26, "training {micro_batch_size: 7}"},
        PairCase{"sharded_weights", 7,
                 "resources {workers: 2} training {micro_batch_size: 1} "
                 "tuning {sharding: SHARDING_WEIGHTS}"},
        PairCase{"three_ranks", 10,
                 "resources {workers: 3} training {micro_batch_size: 2} "
                 "tuning {sharding: SHARDING_GRADIENTS}"},
        PairCase{"fp8", 7,
                 "resources {workers: 2} training {micro_batch_size: 1 "
                 "precision: PRECISION_FP8}",
                 0.2},
        PairCase{"dpo_sft", 4, "resources {workers: 2}", 1e-4,
                 "dpo {sft_weight: 0.5}"},
        PairCase{"orpo", 4, "resources {workers: 2}", 1e-4,
                 "objective: OBJECTIVE_ORPO orpo {beta: 0.5}"},
        PairCase{"simpo", 4, "resources {workers: 2}", 1e-4,
                 "objective: OBJECTIVE_SIMPO simpo {beta: 2 gamma: 0.5}"}),
    [](const auto& test) { return test.param.name; });

TEST_P(PairStep, FollowsTheReferenceWithTheSameBitsGraphOrNot) {
  const std::string objective = " training {" + GetParam().objective + "}";
  v1::ResolvedJob lone = PairJob(GetParam().pairs, objective);
  lone.mutable_spec()->mutable_resources()->set_device(
      v1::ResourcesSpec::DEVICE_CPU);
  lone.mutable_spec()->mutable_training()->set_micro_batch_size(
      GetParam().pairs);
  AbsentPeers nobody(0, 1);
  Numbers want = ValueOf(TrainOnPairs(lone, *CreateReferenceDevice(), nobody));
  want.pop_back();

  std::vector<Numbers> runs;
  for (const bool graph : {true, false}) {
    v1::ResolvedJob job =
        PairJob(GetParam().pairs, GetParam().changes + objective);
    job.mutable_spec()->mutable_tuning()->set_cuda_graph(graph);
    const int size = job.spec().resources().workers();
    for (const auto& rank : OnGpuRanks(
             size, runs.size() + 1,
             [&](cuda::CudaDevice&gpu, int index, Rendezvous&rendezvous) {
               const auto nccl = ValueOf(
                   ConnectNccl(gpu, {.rank = index, .size = size}, rendezvous));
               return TrainOnPairs(job, gpu, *nccl);
             })) {
      Numbers& got = runs.emplace_back(ValueOf(rank));
      // The short step has no graph, nor has the first of each number of rows.
      EXPECT_TRUE(graph ? got.back() >= 3 : got.back() == 0) << got.back();
      got.pop_back();
    }
  }
  EXPECT_THAT(runs[0], testing::Pointwise(
                           testing::DoubleNear(GetParam().tolerance), want));
  EXPECT_THAT(runs, testing::Each(runs[0]));
}

}  // namespace
}  // namespace lockstep
