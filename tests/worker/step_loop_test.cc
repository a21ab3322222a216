// The step loop with all its threads in one process, for ThreadSanitizer to
// watch: loaders, streams, pools, and ranks joined by the real Gloo.
#include <cmath>
#include <thread>

#include "comm/gloo_communicator.h"
#include "data/batch_loader.h"
#include "data/dataset.h"
#include "data/token_shard.h"
#include "kernels/cpu/cpu_device.h"
#include "tests/worker/rank_threads.h"
#include "tests/worker/tiny_job.h"
#include "worker/engine/trainer.h"

namespace lockstep {
namespace {

constexpr int kSteps = 5;

struct RankRun {
  std::vector<StepResult> steps;
  std::vector<std::byte> weights;
  std::vector<StreamSpan> trace;
  size_t buckets = 0;
};

using Tamper = std::function<void(int rank, int step, Batch&, const Trainer&)>;

// The last rank asks to stop from its third step on, which only the result
// shows. `traced` steps, and the evaluations after them, are traced.
std::vector<RankRun> Train(const std::string& family,
                           const std::string& changes,
                           const Tamper& tamper = {}, Range traced = {-1, -1}) {
  const v1::ResolvedJob job =
      TinyJob(family, "training {global_batch_size: 7} " + changes);
  const Workload work = WorkloadOf(job.spec());
  const auto stream = std::make_shared<TokenStream>(
      std::vector{ValueOf(OpenTokenShard(job.train_files(0).paths(0))).tokens});
  const Dataset dataset({{.parts = {{.stream = stream, .total = 100}}}},
                        {.sequence_length = work.sequence_length,
                         .vocab_size = job.shape().vocab_size(),
                         .shuffle = true});
  std::vector<RankRun> runs(work.workers);
  OnEachRank(
      work.workers,
      job.spec().tuning().algorithm() == v1::TuningSpec::ALGORITHM_TREE,
      [&](Device& device, Communicator& communicator) {
        const int rank = communicator.rank();
        RankRun& run = runs[rank];
        const auto trainer =
            ValueOf(Trainer::Create(job, device, communicator, [&] {
              return rank == work.workers - 1 && run.steps.size() >= 2;
            }));
        const bool scaled = work.compute == DType::kF16;
        EXPECT_OK(trainer->Load(
            RandomParameters(1),
            {.loss_scale =
                 scaled ? job.spec().training().loss_scale().initial() : 1}));
        const int64_t batch_tokens = work.batch_size * work.sequence_length;
        const Memory ring = ValueOf(
            device.AllocateStaging(BatchLoader::StagingBytes(batch_tokens)));
        BatchLoader loader({0, kSteps}, batch_tokens, ring.get(),
                           [&](int64_t step, const SequenceArrays& out) {
                             // The last step is short, which leaves some ranks
                             // with nothing.
                             return dataset.ReadBatch(
                                 Block(7 * (kSteps - 1) + 1, 7, step), rank,
                                 work.workers, out);
                           });
        for (int step = 0; step < kSteps; ++step) {
          Batch batch = ValueOf(loader.Next());
          if (tamper) tamper(rank, step, batch, *trainer);
          if (step == traced.begin) {
            EXPECT_OK(trainer->streams().BeginTrace());
          }
          if (step == traced.end) trainer->streams().EndTrace();
          run.steps.push_back(ValueOf(trainer->Step(batch, 1e-2)));
          EXPECT_TRUE(
              std::isfinite(ValueOf(trainer->Evaluate(batch)).loss_sum));
        }
        run.trace = trainer->streams().TakeTrace();
        run.buckets = trainer->model().shards().size();
        for (const Tensor& weights : trainer->model().ReplicatedWeights()) {
          run.weights.resize(run.weights.size() + weights.bytes());
          EXPECT_OK(trainer->model().Download(
              weights, &run.weights.end()[-weights.bytes()]));
        }
      });
  return runs;
}

void ExpectToFollow(const std::vector<RankRun>& runs, const RankRun& want,
                    double tolerance) {
  for (const RankRun& run : runs) {
    EXPECT_TRUE(run.weights == runs[0].weights) << "the replicas differ";
    for (int step = 0; step < kSteps; ++step) {
      EXPECT_NEAR(run.steps[step].loss, want.steps[step].loss, tolerance)
          << "at step " << step;
      EXPECT_NEAR(run.steps[step].grad_norm / want.steps[step].grad_norm, 1,
                  10 * tolerance)
          << "at step " << step;
      EXPECT_EQ(run.steps[step].stop, step >= 2);
    }
  }
}

class StepLoop : public testing::TestWithParam<std::string> {};

INSTANTIATE_TEST_SUITE_P(Sharding, StepLoop,
                         testing::Values("NONE", "OPTIMIZER", "GRADIENTS",
                                         "WEIGHTS"),
                         [](const auto& test) { return test.param; });

TEST_P(StepLoop, EveryLayoutFollowsOneWorker) {
  for (const std::string family : {"gpt2", "mistral"}) {
    const std::string common = fmt::format(
        "training {{precision: PRECISION_FP32}} tuning {{sharding: "
        "SHARDING_{}}} ",
        GetParam());
    const RankRun alone = Train(family, common)[0];
    for (const char* layout :
         {"resources {workers: 2} tuning {bucket_mib: 0.001}",
          "resources {workers: 3} training {micro_batch_size: 1} tuning "
          "{bucket_mib: 0.02 recompute: RECOMPUTE_BLOCKS}",
          "resources {workers: 3} training {micro_batch_size: 2} tuning "
          "{overlap: false algorithm: ALGORITHM_TREE}"}) {
      SCOPED_TRACE(family + ": " + layout);
      ExpectToFollow(Train(family, common + layout), alone, 1e-4);
    }
  }
}

TEST_P(StepLoop, NarrowGradientsStayCloseToWideOnes) {
  const std::string common = fmt::format(
      "resources {{workers: 2}} tuning {{bucket_mib: 0.01 sharding: "
      "SHARDING_{}}} ",
      GetParam());
  ExpectToFollow(
      Train("qwen3", common + "tuning {reduce_dtype: REDUCE_DTYPE_BF16}"),
      Train("qwen3", common)[0], 1e-2);
}

TEST_P(StepLoop, OverflowOnOneRankSkipsTheStepOnAll) {
  const std::vector<RankRun> runs = Train(
      "llama",
      fmt::format(
          "resources {{workers: 2}} training {{precision: PRECISION_FP16 "
          "loss_scale {{initial: 131072}}}} tuning {{sharding: SHARDING_{}}}",
          GetParam()),
      [](int rank, int step, Batch& batch, const Trainer&) {
        // Not divided among the tokens, this rank's gradients are too large.
        if (rank == 1 && step == 1) batch.trained_tokens = 1;
      });
  for (const RankRun& run : runs) {
    for (int step = 0; step < kSteps; ++step) {
      EXPECT_EQ(run.steps[step].skipped, step == 1);
      EXPECT_EQ(run.steps[step].loss_scale, step <= 1 ? 131072 : 65536);
    }
    EXPECT_TRUE(run.weights == runs[0].weights);
  }
}

TEST_P(StepLoop, NoStepDependsOnTheGradientsLeftByTheLast) {
  const auto poison = [](int, int, Batch&, const Trainer& trainer) {
    for (const BucketShard& shard : trainer.model().shards()) {
      for (const Tensor& left : {shard.gradients.local, shard.gradients.sum})
        std::fill_n(left.As<float>(), left.cols, NAN);
    }
  };
  // A tied table and an untied one. Three workers pad the matrices, and their
  // first pass is empty for some.
  for (const auto& [family, workers] :
       {std::pair{"gpt2", 1}, {"gpt2", 3}, {"mistral", 3}}) {
    const std::string job = fmt::format(
        "resources {{workers: {}}} training {{micro_batch_size: 1}} tuning "
        "{{bucket_mib: 0.02 sharding: SHARDING_{}}}",
        workers, GetParam());
    const RankRun poisoned = Train(family, job, poison)[0];
    EXPECT_FALSE(poisoned.steps.back().skipped);
    EXPECT_TRUE(poisoned.weights == Train(family, job)[0].weights) << job;
  }
}

TEST_P(StepLoop, ATraceHoldsEveryStreamAndBucketAndChangesNoBit) {
  const std::string job = fmt::format(
      "resources {{workers: 2}} tuning {{bucket_mib: 0.001 sharding: "
      "SHARDING_{}}}",
      GetParam());
  const RankRun traced = Train("llama", job, {}, {1, 3})[1];
  EXPECT_TRUE(traced.weights == Train("llama", job)[1].weights);

  std::map<StreamRole, double> busy_until;
  std::map<int, int> reductions;
  double backward_seconds = 0;
  for (const auto& [stream, activity, start, seconds] : traced.trace) {
    const std::string name = activity.name;
    EXPECT_GE(start, busy_until[stream] - 1e-9) << name;
    busy_until[stream] = start + seconds;
    if (name.find("reduce") != std::string::npos && activity.bucket >= 0)
      ++reductions[activity.bucket];
    if (name == "backward") backward_seconds += seconds;
  }
  EXPECT_EQ(busy_until.size(), 3);
  EXPECT_EQ(reductions.size(), traced.buckets);
  EXPECT_THAT(reductions, testing::Each(testing::Pair(testing::_, 2)));
  EXPECT_GT(backward_seconds, 0);
  // The metrics add the classifier's part.
  EXPECT_LT(backward_seconds, traced.steps[1].times.backward_seconds +
                                  traced.steps[2].times.backward_seconds);
}

TEST(TwoWorkers, GiveTheSameBitsWhateverTheirBuckets) {
  for (const std::string job :
       {"training {precision: PRECISION_FP32}",
        "training {precision: PRECISION_BF16 micro_batch_size: 2}"}) {
    const auto train = [&](const std::string& tuning) {
      return Train("mistral", fmt::format("{} resources {{workers: 2}} "
                                          "tuning {{{}}}",
                                          job, tuning))[0];
    };
    const RankRun small = train("bucket_mib: 0.001");
    for (const char* tuning : {"bucket_mib: 0.03", "overlap: false"}) {
      const RankRun other = train(tuning);
      EXPECT_LT(other.buckets, small.buckets);
      EXPECT_TRUE(other.weights == small.weights) << tuning;
      for (int step = 0; step < kSteps; ++step)
        EXPECT_EQ(other.steps[step].grad_norm, small.steps[step].grad_norm);
    }
  }
}

TEST(Gloo, CollectivesSumPartsLargerThanASegment) {
  constexpr int kRanks = 3;
  constexpr int64_t kPart = 300'001;
  for (const bool tree : {false, true}) {
    OnEachRank(kRanks, tree, [&](Device& device, Communicator& communicator) {
      std::vector<float> scattered(kRanks * kPart);
      std::vector<float> want(scattered.size());
      for (size_t i = 0; i < want.size(); ++i) {
        scattered[i] = static_cast<float>(i % 1000 << communicator.rank());
        want[i] = static_cast<float>(i % 1000 * 7);
      }
      std::vector<float> reduced = scattered;
      const auto stream = device.CreateStream(StreamRole::kCommunication);
      const Tensor parts =
          Tensor::Dense(scattered.data(), DType::kF32, 1, kRanks * kPart);
      communicator.ReduceScatter(parts, *stream);
      communicator.AllGather(parts, *stream);
      communicator.AllReduce(
          Tensor::Dense(reduced.data(), DType::kF32, 1, kRanks * kPart),
          *stream);
      EXPECT_OK(stream->Synchronize());
      EXPECT_TRUE(scattered == want);
      EXPECT_TRUE(reduced == want);
    });
  }
}

TEST(Gloo, APeerThatHangsUpOrStaysSilentFailsTheCollective) {
  const auto device = CreateCpuDevice({.threads = 1});
  for (const bool silent : {false, true}) {
    LocalRendezvous rendezvous;
    std::unique_ptr<Communicator> peer;
    std::jthread dialling([&] {
      peer = ValueOf(ConnectGloo({.rank = 1, .size = 2}, rendezvous));
    });
    const auto own = ValueOf(ConnectGloo(
        {.size = 2, .timeout = std::chrono::seconds(silent ? 1 : 60)},
        rendezvous));
    dialling.join();
    if (!silent) peer.reset();
    double value = 1;
    const auto stream = device->CreateStream(StreamRole::kCommunication);
    own->AllReduce(Tensor::Dense(&value, DType::kF64, 1, 1), *stream);
    const absl::Status status = stream->Synchronize();
    EXPECT_TRUE(absl::IsUnavailable(status));
    EXPECT_TRUE(
        FailsWith(status, {"Lost contact", silent ? "in time" : "rank 1"}));
  }
}

}  // namespace
}  // namespace lockstep
