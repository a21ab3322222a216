// Jobs on GPUs when a rank, a node or an attention engine fails.
#include <csignal>

#include "absl/strings/str_join.h"
#include "proto/worker_task.h"
#include "tests/cuda/gpu_job.h"
#include "tests/support/scoped_variable.h"

namespace lockstep {
namespace {

// A coordinator, and an agent that is given two GPUs, out of their order.
class GpuCluster : public GpuJob {
 protected:
  ~GpuCluster() override { unsetenv("LOCKSTEP_COORDINATOR"); }

  void SetUp() override {
    if (OnCpu()) GTEST_SKIP() << "it is about GPUs";
    GpuJob::SetUp();
    if (IsSkipped() || HasFailure()) return;
    coordinator_.emplace(Arguments{"coordinator", "--state-dir",
                                   folder_.Path("state"), "--listen",
                                   "127.0.0.1:0"});
    ASSERT_TRUE(Eventually([&] {
      const std::string log = coordinator_->ErrorsSoFar();
      const size_t at = log.find("127.0.0.1:");
      if (at == std::string::npos) return false;
      const size_t end = log.find_first_not_of("0123456789", at + 10);
      return setenv("LOCKSTEP_COORDINATOR", log.substr(at, end - at).c_str(),
                    1) == 0;
    }));
    allowed_ = {gpus_.back().uuid(), gpus_.front().uuid()};
    if (!SharesOneGpu())
      setenv("CUDA_VISIBLE_DEVICES", absl::StrJoin(allowed_, ",").c_str(), 1);
    agent_.emplace(Arguments{"agent"});
    RestoreVisibleGpus();
  }

  bool SharesOneGpu() const {
    return PhysicalUuid(gpus_[0]) == PhysicalUuid(gpus_[1]);
  }

  std::string Submit(Arguments settings) const {
    settings.push_back("resources.device=cuda");
    const Result submitted = Lockstep(With("submit", settings));
    EXPECT_TRUE(Succeeded(submitted));
    return submitted.out.substr(0, submitted.out.find('\n'));
  }

  static Json Status(const std::string& id) {
    return Json::parse(Lockstep({"status", id, "--json"}).out);
  }

  std::vector<std::string> allowed_;
  std::optional<Command> coordinator_;
  std::optional<Command> agent_;
};

TEST_F(GpuCluster, AKilledRankIsBlamedAndTheJobGoesOnAsItWouldHave) {
  const Arguments endless = {
      "resources.workers=2", "training.steps=1000000", "schedule.kind=constant",
      "checkpoint.every_steps=2", "tuning.sharding=optimizer",
      // Two jobs that timed their matmuls might round differently.
      "tuning.measure_matmuls=false"};
  const std::string id = Submit(endless);
  ASSERT_TRUE(
      Eventually([&] { return Status(id).value("checkpoint_step", 0) > 0; }));
  const Json before = Status(id);
  const pid_t rank_1 = before["workers"][1]["pid"];
  ASSERT_GT(rank_1, 0);
  kill(rank_1, SIGKILL);
  ASSERT_TRUE(Eventually([&] {
    const Json job = Status(id);
    return job["attempt"] == 2 &&
           job["checkpoint_step"] > before["checkpoint_step"].get<int>() + 2;
  }));
  EXPECT_EQ(Status(id)["failures"][0]["rank"], 1);
  ASSERT_TRUE(Succeeded(Lockstep({"cancel", id})));
  Lockstep({"wait", id});

  Arguments undisturbed = endless;
  undisturbed[1] = fmt::format("training.steps={}", Metrics().size());
  undisturbed.push_back(Set("output_dir", "undisturbed"));
  ASSERT_TRUE(Succeeded(Lockstep({"wait", Submit(undisturbed)})));
  EXPECT_EQ(Column("loss"), Column("loss", "undisturbed"));
}

TEST_F(GpuCluster, EachRankSeesItsJobsGpusAndTakesItsOwn) {
  if (SharesOneGpu()) GTEST_SKIP() << "it needs two GPUs";
  for (const int workers : {2, 1}) {
    const std::string id = Submit({"training.steps=2",
                                   fmt::format("resources.workers={}", workers),
                                   Set("output_dir", std::to_string(workers))});
    ASSERT_TRUE(Succeeded(Lockstep({"wait", id})));
    std::vector<std::string> used;
    const Json job = Status(id);
    for (const Json& worker : job["workers"]) used.push_back(worker["gpu"]);
    ASSERT_EQ(used.size(), workers);
    EXPECT_THAT(used, testing::IsSubsetOf(allowed_));
    const std::string logs = Lockstep({"logs", id}).out;
    for (const std::string& uuid : used) {
      EXPECT_TRUE(
          Mentions(logs, {fmt::format("Using {} of CUDA_VISIBLE_DEVICES={}.",
                                      uuid, absl::StrJoin(used, ","))}));
    }
  }
}

// Rank 1 is inside a collective meanwhile.
TEST_F(GpuJob, ARankThatFailsAloneIsHeardAtOnce) {
  ASSERT_TRUE(Succeeded(Train({"training.steps=1"})));
  folder_.Write("out/models/step-00000002-attempt-0002/notes.txt",
                "In the way of the next export.");
  const Result result = Train({"training.steps=2", "resources.max_restarts=0"});
  EXPECT_TRUE(Exited(result, 1, {"step-00000002-attempt-0002", "not empty"}));
  EXPECT_THAT(result.err, testing::Not(testing::HasSubstr("hung")));
}

// These need faults that only the harness can make.
class HarnessJob : public GpuJob {
 protected:
  void SetUp() override {
    if (!OnHarness()) GTEST_SKIP() << "it needs the harness";
    GpuJob::SetUp();
  }
};

class BrokenEngine : public HarnessJob,
                     public testing::WithParamInterface<std::string> {};

INSTANTIATE_TEST_SUITE_P(That, BrokenEngine,
                         testing::Values("wrong", "faults", "hangs"),
                         [](const auto& test) { return test.param; });

TEST_P(BrokenEngine, CostsAWarningAndNotTheJob) {
  const ScopedVariable broken("LOCKSTEP_HARNESS_WGMMA", GetParam());
  const std::map<std::string, std::string> words = {
      {"wrong", "disagrees"}, {"faults", "faulted"}, {"hangs", "hung"}};
  const Result result =
      Train({"training={precision: bf16, steps: 2, global_batch_size: 7}",
             "resources.max_restarts=0"});
  ASSERT_TRUE(Exited(result, 0,
                     {"hopper attention engine is left out",
                      words.at(GetParam()), "slow for this GPU"}));
  EXPECT_NEAR(Column("loss").at(0), Losses("llama")[0], 2e-2);
}

TEST_P(BrokenEngine, CostsTheHopperMatMulAndNotTheJob) {
  const ScopedVariable broken("LOCKSTEP_HARNESS_WGMMA", GetParam());
  Arguments job = AlignedModel();
  job.insert(job.end(),
             {"training={precision: bf16, steps: 2}",
              "tuning.attention=builtin", "resources.max_restarts=0"});
  ASSERT_TRUE(Exited(Train(job), 0, {"Hopper matmul is left out"}));
  job.insert(job.end(), {"resources.device=cpu", Set("output_dir", "cpu")});
  ASSERT_TRUE(Succeeded(Train(job)));
  EXPECT_THAT(Column("loss"), testing::Pointwise(testing::DoubleNear(1e-2),
                                                 Column("loss", "cpu")));
}

// Only the short last batch, and the classifier's rows, leave a partial tile.
TEST_F(HarnessJob, AnAlgorithmThatDropsTheLastTileOfKCostsAWarningAndNoStep) {
  Arguments job = AlignedModel();
  job.insert(job.end(), {"data.train=" + Golden("chats.jsonl"),
                         "data.tokenizer=bytes", "data.chat_template=plain",
                         "data={sequence_length: 72, packing: false}",
                         "training={precision: bf16, steps: null, epochs: 1}",
                         "training.global_batch_size=4"});
  ASSERT_TRUE(Succeeded(Train(job)));
  const ScopedVariable three("LOCKSTEP_HARNESS_FASTEST_ALGORITHM", "0");
  const ScopedVariable faulty("LOCKSTEP_HARNESS_SHORT_ALGORITHM", "0");
  job.push_back(Set("output_dir", "faulty"));
  ASSERT_TRUE(Exited(Train(job), 0, {"algorithms failed its check"}));
  EXPECT_TRUE(Weights() == Weights("faulty"));

  const Arguments eval = {"eval", Golden("llama"), Golden("tokens.bin"),
                          "--json", "--device"};
  const auto loss_on = [&](const std::string& device) {
    Arguments command = eval;
    command.push_back(device);
    return Json::parse(Lockstep(command).out)["loss"].get<double>();
  };
  EXPECT_NEAR(loss_on("cuda"), loss_on("cpu"), 1e-5);
}

TEST_F(HarnessJob, AFullDevShmIsBlamedOnItsRank) {
  const ScopedVariable full("LOCKSTEP_HARNESS_NCCL_FAULT", "shm:1");
  EXPECT_TRUE(Exited(Train({"resources.max_restarts=0"}), 1,
                     {"Rank 1 on", "No space left", "/dev/shm"}));
}

TEST_F(HarnessJob, AResumeSaysWhenItsGpusHaveChanged) {
  int steps = 0;
  const auto resume_on = [&](const std::string& machine) {
    const ScopedVariable described("LOCKSTEP_HARNESS_MACHINE",
                                   "gpus=3," + machine);
    const Result result = Train(
        {"resources.workers=3", fmt::format("training.steps={}", ++steps)});
    EXPECT_TRUE(Succeeded(result));
    return result.err;
  };
  resume_on("host=a");
  EXPECT_THAT(resume_on("host=a"),
              testing::Not(testing::HasSubstr("rounding")));
  EXPECT_TRUE(Mentions(resume_on("host=b"), {"on other GPUs", "rounding"}));
  EXPECT_TRUE(Mentions(resume_on("host=b,model=NVIDIA H200"),
                       {"now on NVIDIA H200", "rounding"}));
}

}  // namespace
}  // namespace lockstep
