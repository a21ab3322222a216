// Real workers that share each sequence.
#include <csignal>
#include <fstream>

#include "base/file.h"
#include "tests/end_to_end/preference_job.h"

namespace lockstep {
namespace {

using ContextParallel = JobTest;

auto NearlyThese(const std::vector<double>& want) {
  return testing::Pointwise(testing::DoubleNear(2e-5), want);
}

// The run's workers are its only children.
std::vector<pid_t> ChildrenOf(pid_t parent) {
  std::vector<pid_t> children;
  const std::string threads = fmt::format("/proc/{}/task", parent);
  for (const std::string& thread : ValueOf(ListFolder(threads))) {
    std::ifstream listed(fmt::format("{}/{}/children", threads, thread));
    for (pid_t child = 0; listed >> child;) children.push_back(child);
  }
  return children;
}

TEST_F(ContextParallel, AJobResumesUnderOtherDegreesAndCountsEachTokenOnce) {
  const Arguments job = {"schedule={kind: constant, warmup_steps: 0}",
                         "data.validation=" + Golden("tokens.bin"),
                         "evaluation={every_steps: 2, max_sequences: 8}"};
  const auto run = [&](Arguments settings) {
    settings.insert(settings.begin(), job.begin(), job.end());
    return Succeeded(Run(settings));
  };
  ASSERT_TRUE(run({"training.steps=8", Set("output_dir", "alone")}));
  ASSERT_TRUE(run({"training.steps=2", "tuning.context_parallel=3"}));
  ASSERT_TRUE(
      run({"training.steps=4", "resources.workers=4",
           "tuning={context_parallel: 2, sharding: weights, shard_group: 2}"}));
  ASSERT_TRUE(run({"training.steps=6",
                   "tuning={context_parallel: 4, sharding: optimizer}"}));
  ASSERT_TRUE(run({"training.steps=8"}));
  for (const char* key : {"loss", "validation_loss", "tokens", "input_tokens"})
    EXPECT_THAT(Column(key), NearlyThese(Column(key, "alone"))) << key;
}

TEST_F(ContextParallel, DpoFollowsTrl) {
  ASSERT_TRUE(Succeeded(Run(PreferenceSettings(
      "chats", {"resources.workers=4", "tuning.context_parallel=2"}))));
  for (const char* key : {"loss", "reward_margin", "grad_norm"})
    EXPECT_THAT(Column(key), testing::Pointwise(testing::DoubleNear(1e-3),
                                                TrlResult("chats", key)))
        << key;
}

TEST_F(ContextParallel, AKilledWorkerCostsOnlyTheStepsSinceTheLastSave) {
  Arguments job = {"training={steps: 150, global_batch_size: 1}",
                   "tuning.context_parallel=2", "checkpoint.every_steps=10"};
  Command run(With("run", job));
  ASSERT_TRUE(Eventually([&] { return Metrics().size() > 30; }))
      << run.ErrorsSoFar();
  const std::vector<pid_t> workers = ChildrenOf(run.process().pid());
  ASSERT_EQ(workers.size(), 2);
  kill(workers.back(), SIGKILL);
  EXPECT_TRUE(Exited(run.Finish(), 0, {"Resuming from step"}));
  job.push_back(Set("output_dir", "unbroken"));
  ASSERT_TRUE(Succeeded(Run(job)));
  EXPECT_TRUE(Weights() == Weights("unbroken"));
  EXPECT_EQ(Column("loss"), Column("loss", "unbroken"));
}

}  // namespace
}  // namespace lockstep
